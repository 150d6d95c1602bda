"""From a torch model to a checked ONNX graph."""
