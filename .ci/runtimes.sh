# Installs the real runtimes for tests/runtimes: the WebGPU plugin with a software adapter, onnxruntime-web with
# Chromium, older CPU releases, and the CUDA provider over stand-in libraries. Sourced by .ci/run, with its virtual
# environment active and $WORK set.

export GQA_FUSER_ORT_WEB="$WORK/ort-web" GQA_FUSER_OLD_ORT="$WORK/old-ort" GQA_FUSER_DRY_CUDA="$WORK/dry-cuda"
export VK_ICD_FILENAMES="$WORK/mesa/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 ORT_DISABLE_TELEMETRY=1
export GALLIVM_PERF=nopt # compiling shaders takes longer than running them

runtimes_system() {
    command -v chromium >/dev/null && command -v valgrind >/dev/null && dpkg -s libvulkan1 >/dev/null 2>&1 && return
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium libvulkan1 valgrind >/dev/null
}

# Only the browser's files, without the package's dependencies.
runtimes_web() {
    mkdir -p "$GQA_FUSER_ORT_WEB/$1"
    cd "$GQA_FUSER_ORT_WEB/$1"
    tar xzf "$(npm pack --silent "onnxruntime-web@$1")" --strip-components=1 package/dist
}

runtimes_jobs=()
runtimes_system &
runtimes_jobs+=($!)
# Debian 12's own lavapipe is too old for the plugin.
micromamba create --yes --quiet --prefix "$WORK/mesa" --override-channels -c conda-forge "mesa-lavapipe=26.2" >/dev/null &
runtimes_jobs+=($!)
for runtimes_version in 1.21.1 1.31.1; do
    runtimes_web "$runtimes_version" &
    runtimes_jobs+=($!)
done
# The oldest, the first that captures opset 23, the first without cuDNN, and the newest.
for runtimes_version in 1.20.2 1.24.4 1.28.0 1.32.0; do
    python tests/support/cuda/build.py "$GQA_FUSER_DRY_CUDA/$runtimes_version" "$runtimes_version" &
    runtimes_jobs+=($!)
done

pip install --quiet --no-compile "onnxruntime==1.32.*" onnxruntime-ep-webgpu==0.5.0
# Each release that a report can name as its oldest.
for runtimes_version in 1.20.1 1.21.1 1.22.1 1.23.2 1.24.4 1.25.1 1.26.0 1.27.0 1.28.0 1.29.0 1.30.0 1.31.1; do
    uv pip install --quiet --no-deps --target "$GQA_FUSER_OLD_ORT/$runtimes_version" \
        "onnxruntime==$runtimes_version"
done

for runtimes_job in "${runtimes_jobs[@]}"; do
    wait "$runtimes_job"
done
