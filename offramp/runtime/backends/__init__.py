"""The libraries that run graphs: ONNX Runtime and OpenVINO on a CPU, and those for a GPU."""
