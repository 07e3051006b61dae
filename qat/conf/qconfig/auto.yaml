# Dynamic int8 for recurrent layers, and static int8 for all else.
scheme: auto
