"""Files for phones and Arm boards: `.tflite` for LiteRT and `.pte` for ExecuTorch. Both run on XNNPACK."""
