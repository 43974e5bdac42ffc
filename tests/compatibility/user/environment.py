def reply(turns, **columns):
    return "1" if len(turns) == 1 else None
