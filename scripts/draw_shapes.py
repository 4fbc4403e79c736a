"""Draws the data of the bundled `images` recipe: one coloured shape in each picture, at a random place and size.

The pictures are data URIs in two CSV files, so that the recipe needs no folder beside them.
"""

import csv
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from areno.data.images.pixels import data_uri

SIDE = 96
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (30, 70, 220), "yellow": (240, 210, 20)}
SHAPES = ("circle", "square", "triangle")
FILES = {"shapes.csv": 4, "shapes-eval.csv": 2}
"""With the number of pictures of each colour and shape."""


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    picture, radius = Image.new("P", (SIDE, SIDE), (255, 255, 255)), rng.randint(18, 34)
    pen, (x, y) = ImageDraw.Draw(picture), (rng.randint(radius, SIDE - radius) for _ in range(2))
    if shape == "circle":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), COLOURS[colour])
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=COLOURS[colour])
    return picture


def main() -> None:
    rng = random.Random(0)
    for name, count in FILES.items():
        kinds = list(product(COLOURS, SHAPES)) * count
        rng.shuffle(kinds)
        with (Path(__file__).parents[1] / "recipes" / "data" / name).open("w", newline="") as file:
            table = csv.writer(file, lineterminator="\n")
            table.writerow(["image", "question", "answer"])
            table.writerows([data_uri(draw(*kind, rng)), "What is this?", " ".join(kind)] for kind in kinds)


if __name__ == "__main__":
    main()
