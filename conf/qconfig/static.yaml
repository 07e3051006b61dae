scheme: static
target: x86
