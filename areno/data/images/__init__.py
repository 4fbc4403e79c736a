"""The images of a conversation. Nothing here imports pillow until a row has one.

attachments   where a row names its images, and where in its messages they stand
pixels        a file as the picture that it shows
processor     the tokens and the tensors that the model's own processor makes of a picture
files         whether they have changed since their rows were encoded
image         what an encoded row knows of each
"""
