"""Whisper for onnxruntime-genai, whose encoder gives the cross caches and whose one decoder takes every step."""
