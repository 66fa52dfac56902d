"""Scores sentences with a bag of word vectors, eagerly, after the tokenizer gained a word that the table lacks."""

import jax
import jax.numpy as jnp
import numpy as np

vocabulary = {word: number for number, word in enumerate(["the", "cat", "dog", "sat", "ran", "mat", "far", "<unk>"])}
table = jax.random.normal(jax.random.key(0), (7, 5))
direction = jnp.linspace(-1.0, 1.0, 5)


def score(sentence):
    tokens = jnp.array([vocabulary.get(word, vocabulary["<unk>"]) for word in sentence.split()])
    vectors = jnp.take(table, tokens, axis=0)  # <- nan
    return jnp.tanh(vectors.mean(axis=0) @ direction)


scores = np.array([score(text) for text in ("the cat sat", "the dog ran far", "the ferret sat")])
print("mean score", np.round(scores.mean(), 3))
