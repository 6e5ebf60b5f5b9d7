"""Does the model give out an address, a number, a key or a named field of its training rows?"""
