"""What a model's chat template makes of a conversation, as text.

template   rendering it, and finding out by trial what it has no place for
preamble   the Jinja that makes up for that and sets defaults, in training and in the saved template alike
reasoning  the markers in which a model reasons
turns      the prompt of each answer, and the answer as the model would write it
"""
