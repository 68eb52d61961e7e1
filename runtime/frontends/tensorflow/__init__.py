"""Read a TensorFlow SavedModel, by converting it to ONNX. `saved_model` runs `convert` in a process of its own."""
