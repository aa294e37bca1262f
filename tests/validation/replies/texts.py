"""Token sequences that repeat themselves and each other, as replies do."""

import random


def replies(seed, count, tokens=60, vocabulary=30):
    """Pairs of a prompt and its reply."""
    draw, pairs, past = random.Random(seed), [], []
    for _ in range(count):
        text = [vocabulary, vocabulary + 1]
        while len(text) < 30 + tokens:
            source = draw.choice([text, text, past or text, None, None])
            if source:
                start = draw.randrange(2, len(source) + 1)
                text += source[start : start + draw.choice([2, 3, 6, 30])]
            else:
                text += [draw.randrange(1, vocabulary)] * draw.choice([1, 1, 1, 1, 1, 5])
        pairs.append((text[:30], text[30 : 30 + tokens]))
        past += text[30:]
    return pairs


def steps_taken(pairs, propose, finished=lambda prompt, reply: None):
    """The decode steps of an engine that drafts `propose(text)`."""
    steps = 0
    for prompt, reply in pairs:
        whole, place = prompt + reply, len(prompt) + 1
        while place < len(whole):
            for token in propose(whole[:place]):
                if place + 1 == len(whole) or token != whole[place]:
                    break
                place += 1
            place, steps = place + 1, steps + 1
        finished(prompt, reply)
    return steps
