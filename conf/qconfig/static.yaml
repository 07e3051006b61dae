scheme: static
