"""A user's own task, in a module so that the command can name it."""

from that_nlp_library.tasks import CustomTask


class MultipleChoice(CustomTask):
    inputs = "premise", "choice1", "choice2"
    targets = "label"
    model = "AutoModelForMultipleChoice"
    measure = "classes"

    def encode(self, rows, tokenizer):
        choices = zip(rows["premise"], rows["choice1"], rows["choice2"], strict=True)
        pairs = [tokenizer([premise] * len(others), others, truncation=True) for premise, *others in choices]
        return {name: [pair[name] for pair in pairs] for name in pairs[0]} | {"labels": rows["label"]}

    def decode(self, logits, rows):
        return logits.argmax(1)
