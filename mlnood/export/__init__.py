"""A detector, with or without its network, as one ONNX file that needs only onnxruntime.

file        writing the file, and checking it against the detector
portable    torch's operations that ONNX lacks, in terms of those that it has
probe       made-up rows on which the two are compared
"""

from mlnood.export.file import to_onnx

__all__ = ["to_onnx"]
