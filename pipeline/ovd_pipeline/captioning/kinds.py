"""Which names mean people, animals or food, so that a question is put only to objects that it suits."""

from functools import cache

_NAMES = {
    "people": """person, people, man, men, woman, women, child, children, boy, girl, kid, baby, babies,
        toddler, teenager, adult, lady, ladies, guy, gentleman, human, male, female, pedestrian, passenger,
        spectator, tourist, student, worker, player, athlete, skier, snowboarder, skateboarder, skater,
        surfer, swimmer, cyclist, biker, rider, jockey, batter, catcher, umpire, referee, goalkeeper, officer,
        policeman, soldier, chef, doctor, nurse, bride, groom, mother, father""",
    "animals": """animal, dog, puppy, puppies, cat, kitten, horse, pony, ponies, foal, donkey, cow, cattle,
        bull, calf, calves, ox, buffalo, bison, sheep, lamb, ram, goat, pig, hog, deer, antelope, gazelle,
        camel, llama, elephant, bear, cub, panda, zebra, giraffe, lion, tiger, leopard, cheetah, wolf, fox,
        monkey, gorilla, baboon, kangaroo, koala, rhinoceros, hippopotamus, rabbit, squirrel, rat, hamster,
        bird, duck, duckling, goose, geese, swan, pigeon, dove, gull, seagull, parrot, owl, eagle, hawk, crow,
        heron, pelican, penguin, flamingo, ostrich, hen, rooster, frog, lizard, turtle, snake, crocodile,
        alligator, dolphin, whale, shark, insect, butterfly, bee, beetle, spider""",
    "food": """food, fruit, vegetable, apple, banana, orange, lemon, lime, pear, peach, grape, strawberry,
        melon, watermelon, pineapple, tomato, potato, onion, carrot, broccoli, lettuce, cucumber, pepper,
        mushroom, bean, corn, rice, pasta, noodle, salad, soup, sauce, bread, bun, toast, sandwich, burger,
        hamburger, hot dog, hotdog, sausage, bacon, meat, steak, chicken, fish, egg, cheese, pizza, fries,
        cake, cupcake, muffin, pie, pastry, cookie, donut, doughnut, chocolate, ice cream, dessert""",
    "things": "teddy bear, stuffed animal, rocking horse, cd player, dvd player, mp3 player, record player",
}
_KINDS = {" ".join(name.split()): kind for kind, names in _NAMES.items() for name in names.split(",")}


@cache
def labels_of(name: str) -> frozenset[str]:
    """What a question's `only` and `never` can call this name: itself, each of its endings, and its kind."""
    words = name.partition(" (")[0].casefold().split()
    endings = [" ".join(words[start:]) for start in range(len(words))]
    forms = [form for each in endings for form in (each, each.removesuffix("s"), each.removesuffix("es"))]
    kind = next((_KINDS[form] for form in forms if form in _KINDS), "things")
    return frozenset([name.casefold(), *forms, kind])
