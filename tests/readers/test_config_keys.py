from perfmodel.readers.config_keys import ConfigKeys, Format


def test_a_harmless_pattern_may_start_with_anything_and_span_several_words():
    patterns = r"seed logs? (test_)?data \w+_token zero\.(bucket overlap)"
    kind = Format(title="Mine", framework=None, read=print, harmless=patterns)
    config = ConfigKeys(kind, [], {})
    harmless = ["seed", "seed.value", "log", "logs", "data", "hub_token", "zero.overlap"]
    others = ["seeds", "overlap", "zero.stage", "token"]
    assert list(filter(config.is_harmless, harmless + others)) == harmless
