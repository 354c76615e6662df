# Installs OpenVINO, which runs the results of `unfuse`. Sourced by .ci/run, with its virtual environment active and
# $WORK set. Without its dependencies it has no openvino-telemetry, and so reports nothing.

export GQA_FUSER_OPENVINO="$WORK/openvino"
pip install --quiet --no-compile --no-deps --target "$GQA_FUSER_OPENVINO" "openvino==2026.5.*"
