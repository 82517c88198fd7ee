from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from ipu.jobs.generation.text import TextStream

LETTERS = "ab é日😀"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.text(LETTERS, max_size=12), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2), st.randoms())
def test_pieces_are_whole_characters_up_to_a_stop(text, stops, random):
    data, tokens = text.encode(), []
    while data:
        size = random.randint(1, 3)
        tokens, data = [*tokens, data[:size]], data[size:]
    stream = TextStream(lambda ids: b"".join(tokens[i] for i in ids).decode(errors="replace"), (), stops)
    found, seen = "", b""
    for index, token in enumerate(tokens):
        found, seen = found + stream.add(index), seen + token
        assert stream.stopped == any(stop.encode() in seen for stop in stops)
        if stream.stopped:
            break
    seen = seen.decode(errors="ignore")
    assert found + stream.finish() == seen[: min((seen.find(x) for x in stops if x in seen), default=None)]


def test_sentencepiece_keeps_the_space_after_a_prompt_and_joins_its_bytes():
    words = ["▁the", "▁cat", "s", "<0xC3>", "<0xA9>", "<0xE6>", "<0x97>", "<0xA5>"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    for before, first in (([0], " cat"), ([], "cat")):
        stream = TextStream(tokenizer.decode, before, ())
        assert [stream.add(token) for token in (1, 2, 3, 4, 5, 6, 7, 0)] == [first, "s", "", "é", "", "", "日", " the"]
