"""What stands in an archive for the paths of the machine that made it."""

WORK, PYTHON = "/@WORK@", "/@PYTHON@"


def replace(name, content, replacements):
    """Return the content of the file `name` with each key of `replacements` changed to its value."""
    if name.endswith(".safetensors"):
        # An adapter names its base in the header, whose length comes before it.
        end = 8 + int.from_bytes(content[:8], "little")
        header = replace("header", content[8:end], replacements)
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header + content[end:]
    for old, new in replacements.items():
        if old.encode() in content:
            content = content.decode().replace(old, new).encode()  # It fails on any other binary file.
    return content
