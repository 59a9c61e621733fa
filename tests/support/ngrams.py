def plain_ngram_drafts(tokens, count):
    """What follows the first earlier place of the last three tokens, or else two, or one."""
    for length in (3, 2, 1):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []
