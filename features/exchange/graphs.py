"""Dependency parses as a matrix over tokens, and as the `parses` stage's edges between words."""

import numpy as np

from reelcache.features.common.rows import Array


def matrix_of_edges(edges_E4: Array, offsets_L2: Array) -> Array:
    """Each token with itself, with the rest of its word, and with its word's head, both ways."""
    ranges_E22 = edges_E4.reshape(-1, 2, 2)
    starts_L, ends_L = offsets_L2.T
    within_E2L = (starts_L < ranges_E22[..., 1:]) & (ends_L > ranges_E22[..., :1])
    linked_LL = within_E2L[:, 0].T @ within_E2L.any(1)
    linked_LL |= linked_LL.T | np.eye(len(offsets_L2), dtype=bool)
    return np.asarray(linked_LL, np.uint8)


def edges_of_matrix(matrix_LL: Array, offsets_L2: Array) -> tuple[Array, int]:
    """An edge from each word to its head, and the number of links that fit no tree.

    A matrix does not say which end of a link is the head, so a tree hangs from its first word.
    """
    tokens_T = np.flatnonzero(offsets_L2[: min(matrix_LL.shape), 1])
    linked_TT = matrix_LL[tokens_T][:, tokens_T] != 0
    linked_TT |= linked_TT.T | np.eye(len(tokens_T), dtype=bool)
    starts_T, ends_T = offsets_L2[tokens_T].T
    # Pieces of one word touch, and have the same links.
    begins_word_T = np.ones(len(tokens_T), bool)
    begins_word_T[1:] = (starts_T[1:] != ends_T[:-1]) | (linked_TT[1:] != linked_TT[:-1]).any(1)
    ranges_W2 = np.stack([starts_T[begins_word_T], ends_T[np.roll(begins_word_T, -1)]], 1)
    links = np.argwhere(linked_TT[begins_word_T][:, begins_word_T]).tolist()

    neighbours: list[list[int]] = [[] for _ in ranges_W2]
    for word, other in links:
        neighbours[word].append(other)
    heads: dict[int, int] = {}
    for root in range(len(neighbours)):
        if root in heads:
            continue
        heads[root], tree = root, [root]
        for word in tree:
            children = [other for other in neighbours[word] if other not in heads]
            heads.update(dict.fromkeys(children, word))
            tree += children
    kept = sum(word != head for word, head in heads.items())
    heads_W = np.array([heads[word] for word in range(len(heads))], int)
    edges_W4 = np.concatenate([ranges_W2, ranges_W2[heads_W]], 1)
    return edges_W4, (len(links) - len(heads)) // 2 - kept
