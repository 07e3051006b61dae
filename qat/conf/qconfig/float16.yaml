scheme: float16
