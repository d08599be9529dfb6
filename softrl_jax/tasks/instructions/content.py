"""What a built-in prompt asks about, and the two criteria on content that repeating the prompt cannot meet."""

import re

from softrl_jax.data.examples import Constraint
from softrl_jax.tasks.copying import copied_share
from softrl_jax.tasks.instructions.rules import Rule

ANSWER = "content:answer"
OWN_WORDS = "content:own_words"
_MOST_COPIED = 0.2  # It leaves space for a phrase that the prompt dictates.

# Each topic has a question, and an answer that no prompt on it holds.
QUESTIONS = {
    "beekeeping": ("what sweet food bees make", "honey"),
    "tide pools": ("which animal there has claws and walks sideways", "crab"),
    "night trains": ("where a train stops for its passengers", "station"),
    "sourdough": ("what powder bread is made from", "flour"),
    "chess": ("which piece must never be trapped", "king"),
    "glaciers": ("what a glacier is made of", "ice"),
    "street markets": ("what kind of food apples and pears are", "fruit"),
    "kites": ("what keeps a kite in the air", "wind"),
    "lighthouses": ("which vessels a lighthouse warns", "ship"),
    "pottery": ("what a potter shapes", "clay"),
    "thunderstorms": ("what flashes in the sky", "lightning"),
    "libraries": ("what people borrow there", "book"),
    "cycling": ("what riders wear on their heads", "helmet"),
    "owls": ("when most owls hunt", "night"),
    "camping": ("what campers sleep in", "tent"),
    "jazz": ("which instrument has black and white keys", "piano"),
    "volcanoes": ("what flows out in an eruption", "lava"),
    "knitting": ("which tools a knitter holds", "needle"),
    "rowing": ("what rowers sit in", "boat"),
    "bridges": ("what flows under many of them", "river"),
    "deserts": ("what dunes are made of", "sand"),
    "tea": ("which liquid is boiled to make it", "water"),
    "comets": ("what they orbit", "sun"),
    "gardening": ("what plants are rooted in", "soil"),
    "ferries": ("what the people on board are called", "passenger"),
    "puppets": ("what a marionette hangs from", "string"),
    "maps": ("which direction is usually at the top", "north"),
    "snow": ("which season brings it", "winter"),
    "orchards": ("which fruit cider is made from", "apple"),
    "robots": ("what they use to detect their surroundings", "sensor"),
    "caves": ("which flying mammal sleeps there", "bat"),
    "drums": ("what a drummer hits them with", "stick"),
    "windmills": ("what power modern ones make", "electricity"),
    "coral reefs": ("which animals with fins live there", "fish"),
    "museums": ("which works hang on a gallery's walls", "painting"),
    "juggling": ("which round things jugglers throw", "ball"),
    "rivers": ("which animals with fins swim in them", "fish"),
    "baking": ("which appliance a cake goes into", "oven"),
    "telescopes": ("what twinkles in the night sky", "star"),
    "hiking": ("what hikers carry their things in", "backpack"),
    "origami": ("what material is folded", "paper"),
    "whales": ("where they live", "ocean"),
    "castles": ("what their walls are built of", "stone"),
    "picnics": ("what people spread on the grass to sit on", "blanket"),
    "clocks": ("which unit is sixty minutes long", "hour"),
    "ice skating": ("what is fixed under each boot", "blade"),
    "mushrooms": ("which kingdom of life they belong to", "fungi"),
    "radio": ("what carries its signal through the air", "wave"),
    "islands": ("what surrounds them", "water"),
    "carpentry": ("what material a carpenter works with", "wood"),
}
ASKINGS = ("Say {}.", "Make sure that you say {}.", "Tell the reader {}.", "It should say {}.")

RULES: dict[str, Rule] = {
    ANSWER: lambda text, answer: bool(re.search(rf"\b{answer}s?\b", text, re.IGNORECASE)),
    OWN_WORDS: lambda text, prompt: copied_share(prompt, text) <= _MOST_COPIED,
}


def criteria(topic: str, prompt: str) -> tuple[Constraint, Constraint]:
    """The verifier is told the answer, as it is by a checklist that a model has written. The policy is not."""
    answer = QUESTIONS[topic][1]
    return (
        Constraint(ANSWER, {"answer": answer}, f'Give the answer "{answer}".'),
        Constraint(OWN_WORDS, {"prompt": prompt}, "Do the task, and do not repeat the instructions."),
    )
