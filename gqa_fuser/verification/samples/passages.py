"""Short texts of several kinds, written for this package. Calibration and the loss have none in common."""

from __future__ import annotations

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Passage:
    text: str
    question: str = ""  # if the text is the answer in a chat


@dataclass(frozen=True)
class Passages:
    written: tuple[Passage, ...]
    spoken: tuple[str, ...]  # the sentences that speech.npz has

    @property
    def texts(self) -> list[str]:
        return [text for each in self.written for text in (each.question, each.text) if text] + list(self.spoken)


@functools.cache
def reading() -> Passages:
    """Some 4,000 tokens more, for a calibration that needs them."""
    entries = tomllib.loads((resources.files(__package__) / "reading.toml").read_text("utf-8"))["passage"]
    return Passages(tuple(Passage(**entry) for entry in entries), spoken=())


CALIBRATION = Passages(
    written=(
        Passage(
            "The harbour was built in 1847, when the town still lived on fishing. A storm destroyed the outer wall "
            "twelve years later, and most of the boats moved up the river. Today it is used by a ferry, which crosses "
            "to the islands twice a day in summer."
        ),
        Passage(
            "Plants need light to turn water and carbon dioxide into sugar. The green pigment in their leaves absorbs "
            "mostly red and blue light, and reflects the rest. That is why a plant in a dark corner grows tall and "
            "pale: it is reaching for a window.",
            question="Why do plants need light?",
        ),
        Passage(
            "Maria had not planned to stay for dinner, but the rain would not stop. Her brother put another plate on "
            'the table without asking. "You can take the early train," he said, and for once she could not think of '
            "a reason to argue with him."
        ),
        Passage(
            "Use a slice with a negative step:\n\n```python\ndef reverse(text: str) -> str:\n    return text[::-1]\n"
            '\n\nprint(reverse("stone"))  # enots\n```\n\nThis makes a new string, and leaves the old one as it is.',
            question="How do I reverse a string in Python?",
        ),
        Passage(
            "Prices rose by 3.2 percent in March, a little less than economists had expected. The central bank said on "
            "Tuesday that it would leave interest rates unchanged, although two members of its board voted for a cut. "
            "Shares of builders and retailers gained the most."
        ),
        Passage(
            "The train covers 180 km in 2.5 hours, so its average speed is 180 / 2.5 = 72 km/h. At the same speed, the "
            "remaining 54 km take another 45 minutes.",
            question="A train goes 180 km in 2.5 hours. How long will it take for 54 km more?",
        ),
        Passage(
            "function total(items) {\n  let sum = 0;\n  for (const item of items) {\n    if (item.count > 0) {\n"
            "      sum += item.price * item.count;\n    }\n  }\n  return Math.round(sum * 100) / 100;\n}\n"
        ),
        Passage(
            "Heat the oil in a wide pan, and fry the onions until they are soft. Add the rice, stir for a minute, and "
            "then pour in the stock a little at a time. It is ready when the grains are tender but still firm in the "
            "middle, which takes about twenty minutes."
        ),
    ),
    spoken=(
        "Please remember to close the kitchen window before you leave the house.",
        "The next train to the airport leaves in about twenty minutes.",
        "We walked along the river and talked about our plans for the summer.",
    ),
)

HELD_OUT = Passages(
    written=(
        Passage(
            "Glaciers form where more snow falls in winter than melts in summer. Over many years the lower layers are "
            "pressed into ice, which begins to flow downhill under its own weight. The rocks that it carries along "
            "grind the valley into a wide, rounded shape."
        ),
        Passage(
            "Go to bed and get up at the same time each day, even at the weekend. Keep the room cool and dark, and put "
            "your phone away an hour before you lie down. If you drink coffee, try to have the last cup before lunch.",
            question="How can I sleep better?",
        ),
        Passage(
            "The old man unlocked the shop at seven, as he had done for forty years. Nobody came in until noon, when a "
            "girl asked whether he could repair her father's watch. He held it to his ear and smiled. \"It only needs "
            'cleaning," he told her.'
        ),
        Passage(
            "Group the rows by customer, and count each group:\n\n```sql\nSELECT customer_id, COUNT(*) AS orders\n"
            "FROM orders\nGROUP BY customer_id\nORDER BY orders DESC;\n```\n\nThe best customers then come first.",
            question="How do I count each customer's orders in SQL?",
        ),
        Passage(
            "The city council agreed on Monday to spend 14 million on two new schools. Work will begin in the autumn, "
            "and the first pupils should arrive in 2031. Some residents have objected to the plan, saying that the "
            "roads nearby are already too busy."
        ),
        Passage(
            "Dear Ms Okafor,\n\nThank you for your invitation. I am afraid that I cannot come on Friday, as I will be "
            "travelling. Could we meet on Monday at 10:30 instead?\n\nKind regards,\nDaniel",
            question="Write a short email to move a meeting.",
        ),
        Passage(
            "def count_words(path):\n    counts = {}\n    with open(path) as file:\n        for line in file:\n"
            "            for word in line.split():\n                counts[word] = counts.get(word, 0) + 1\n"
            "    return counts\n"
        ),
        Passage(
            "A vaccine shows the immune system a harmless part of a virus. The body learns to make antibodies against "
            "it, and keeps cells that remember how. If the real virus arrives later, the response takes days rather "
            "than weeks, and the illness is usually mild."
        ),
    ),
    spoken=(
        "Good morning everyone, and thank you for coming to this meeting.",
        "It will be cold and cloudy tomorrow, with some rain in the evening.",
        "My sister bought a small red car, and she drives it to work every day.",
    ),
)
