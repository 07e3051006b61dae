scheme: dynamic
