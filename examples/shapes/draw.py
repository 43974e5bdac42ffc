"""Pictures of circles among squares, and rows that ask for their number: python examples/shapes/draw.py FOLDER."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

CELLS = 3  # A picture is a grid of this many places each way.
CELL_PIXELS = 96
COLOURS = ("crimson", "royalblue", "seagreen", "orange", "purple")
QUESTION = "How many circles are there? Answer with a digit."
ROWS = {"train": 400, "eval": 48}


def draw(rng: random.Random) -> tuple[Image.Image, int]:
    """Return a picture, and the number of its circles."""
    circles = rng.randint(1, 4)
    squares = rng.randint(1, 4)
    picture = Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for number, place in enumerate(rng.sample(range(CELLS**2), circles + squares)):
        size = rng.randint(48, 72)
        left, top = (index * CELL_PIXELS + rng.randint(4, CELL_PIXELS - size - 4) for index in divmod(place, CELLS))
        shape = pen.ellipse if number < circles else pen.rectangle
        shape((left, top, left + size, top + size), fill=rng.choice(COLOURS))
    return picture, circles


def write(folder: Path) -> None:
    """Write train.jsonl and eval.jsonl, whose pictures are in pictures/."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in ROWS.items():
        rng = random.Random(split)
        lines = []
        for number in range(count):
            picture, circles = draw(rng)
            name = f"pictures/{split}-{number}.png"
            picture.save(folder / name)
            lines.append(json.dumps({"image": name, "question": QUESTION, "answer": str(circles)}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
