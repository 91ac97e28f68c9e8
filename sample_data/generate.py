"""Writes the stand-in for the clothing reviews: python sample_data/generate.py"""

import csv
import random
from pathlib import Path

ROWS = 3000
HEADER = ["", "Clothing ID", "Age", "Title", "Review Text", "Rating", "Recommended IND"]
HEADER += ["Positive Feedback Count", "Division Name", "Department Name", "Class Name"]
# department: (share in percent, {class name: what a reviewer calls it}, parts that a reviewer mentions)
DEPARTMENTS = {
    "Tops": (42, {"Blouses": "blouse", "Knits": "tee", "Sweaters": "sweater"}, ["sleeve", "neckline", "shoulder"]),
    "Dresses": (27, {"Dresses": "dress"}, ["bodice", "hem", "neckline", "zipper"]),
    "Bottoms": (16, {"Jeans": "denim", "Skirts": "skirt", "Pants": "pant"}, ["waistband", "inseam", "hem"]),
    "Intimate": (8, {"Lounge": "robe", "Sleep": "nightgown", "Swim": "swimsuit"}, ["strap", "lace trim", "elastic"]),
    "Jackets": (5, {"Jackets": "blazer", "Outerwear": "coat"}, ["lining", "collar", "zipper", "sleeve"]),
    "Trend": (2, {"Trend": "jumpsuit"}, ["fringe", "embroidery", "hem"]),
}
WORDS = {
    "colour": "navy ivory olive coral charcoal mustard plum teal rust blush black striped".split(),
    "fabric": "linen cotton wool silk jersey velvet chiffon corduroy rayon flannel".split(),
    "size": ["XS", "small", "medium", "large", "XL", "petite 4", "size 8", "size 12"],
    "event": ["a wedding", "the office", "a weekend trip", "brunch", "a concert", "the café", "a job interview"],
    "height": ["5'1\"", "5'4\"", "5'7\"", "5'10\""],
}
OPENINGS = [
    "I picked up this {item} in {colour} for {event}.",
    "Ordered the {colour} {item} last week, and it came in {days} days.",
    "This {fabric} {item} was a gift from my sister.",
    "Saw it on sale for ${price}, so I took a chance on the {colour}.",
    "I'm {height} and usually wear a {size}.",
    "My second {item} from this brand...",
]
PRAISE = [
    "The {fabric} is soft, and it hasn't pilled after {days} washes.",
    "The {part} sits exactly where it should!",
    'A stranger at {event} called it "perfect", and she was right.',
    "The {size} fits with room to move.",
    "That {colour} is even richer than in the photo :)",
    "Well-made, comfortable, and worth ${price}.",
    "I keep reaching for this {item} whenever I dress for {event}.",
]
COMPLAINTS = [
    "The {fabric} feels thin and scratchy.",
    "Sadly the {part} started to fray within {days} days.",
    'It is sold as "relaxed", but the {size} was not even close.',
    "The {colour} looks washed-out in daylight.",
    "For ${price} I didn't expect such a crooked {part}.",
    "This {item} is going back tomorrow.",
]
GOOD_TITLES = ["Lovely {item}", "So comfortable!", "Great {colour}, great fit", "A new favourite"]
BAD_TITLES = ["Not for me", "Odd {part}", "Pretty, but flimsy", "Runs small"]


def review(number: int, rng: random.Random) -> list[object]:
    department = rng.choices(list(DEPARTMENTS), [share for share, _, _ in DEPARTMENTS.values()])[0]
    _, classes, parts = DEPARTMENTS[department]
    class_name = rng.choice(list(classes))
    rating = rng.choices([1, 2, 3, 4, 5], [4, 7, 12, 22, 55])[0]

    def fill(template: str) -> str:
        words = {name: rng.choice(options) for name, options in WORDS.items()}
        numbers = {"days": rng.randint(2, 12), "price": rng.randint(19, 180)}
        return template.format(item=classes[class_name], part=rng.choice(parts), **words, **numbers)

    opinions = [rng.choice(PRAISE if rng.random() < rating / 5.3 else COMPLAINTS) for _ in range(rng.randint(1, 6))]
    text = fill(rng.choice(OPENINGS))
    for opinion in dict.fromkeys(opinions):
        text += rng.choices([" ", "  ", "\n"], [90, 6, 4])[0] + fill(opinion)
    title = fill(rng.choice(GOOD_TITLES if rating > 3 else BAD_TITLES)) if rng.random() > 0.16 else ""
    if rng.random() < 0.035:
        title = text = ""
    clothing_id = 100 * list(DEPARTMENTS).index(department) + rng.randint(0, 40)
    division = "Intimates" if department == "Intimate" else rng.choice(["General", "General Petite"])
    shelf = [division, department, class_name] if rng.random() > 0.003 else ["", "", ""]
    return [number, clothing_id, rng.randint(18, 80), title, text, rating, int(rating > 2), rng.randint(0, 9), *shelf]


if __name__ == "__main__":
    rng = random.Random(0)
    with (Path(__file__).parent / "Womens_Clothing_Reviews.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([HEADER, *(review(number, rng) for number in range(ROWS))])
