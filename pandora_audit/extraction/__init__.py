"""Can the words of a record be recovered from its beginning?"""
