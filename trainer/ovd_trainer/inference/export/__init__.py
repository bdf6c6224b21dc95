"""Taking a model away: as its learnt weights alone, or as an ONNX graph."""
