# Installs the real consumers for tests/integrations: optimum, onnxruntime-genai, Olive and transformers.js.
# Sourced by .ci/run, with its virtual environment active and $WORK set.

export GQA_FUSER_TRANSFORMERS_JS="$WORK/transformers-js"
mkdir -p "$GQA_FUSER_TRANSFORMERS_JS"
# The install scripts only fetch GPU binaries.
npm install --prefix "$GQA_FUSER_TRANSFORMERS_JS" --ignore-scripts --no-audit --no-fund --no-package-lock \
    --loglevel error @huggingface/transformers@4.3.2 &
consumers_npm=$!

# torch goes first and through pip, so that no other package asks for a CUDA build.
pip install --quiet --no-compile torch==2.13.0 uv
# Olive 0.13.0 fails to import with opentelemetry-sdk 1.46.
uv pip install --quiet torch==2.13.0 "onnx==1.24.*" "onnxruntime==1.32.*" onnxruntime-genai==0.18.0 \
    optimum-onnx==0.1.0 transformers==4.57.6 accelerate==1.16.0 onnxscript==0.7.2 onnxslim==0.1.98 \
    olive-ai==0.13.0 opentelemetry-sdk==1.39.1

# optimum needs transformers 4, and genai's model builder needs 5. Tests put this folder on PYTHONPATH for the latter.
export GQA_FUSER_TRANSFORMERS_5="$WORK/transformers-5"
uv pip install --quiet --target "$GQA_FUSER_TRANSFORMERS_5" transformers==5.27.1

# This lets the tests download SmolLM2-135M-Instruct, whisper-tiny, t5-small, all-MiniLM-L6-v2 and SmolVLM's tokenizer,
# 0.8 GB in all.
export GQA_FUSER_DOWNLOAD=1

# flite speaks a sentence for Whisper. .ci/runtimes.sh installs Chromium.
if ! command -v flite >/dev/null; then
    consumers_sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $consumers_sudo apt-get update -qq
    $consumers_sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends flite >/dev/null
fi

wait "$consumers_npm"
