from pathlib import Path

import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.settings import EvaluationSettings, Settings, load_settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("trajeval.yaml")


def test_arguments_outrank_variables_which_outrank_the_file(config, monkeypatch):
    config.write_text("budget: 1000\nmax_failure_steps: 1\nsample_share: 0.5\n")
    monkeypatch.setenv("TRAJEVAL_BUDGET", "2000")
    monkeypatch.setenv("TRAJEVAL_MAX_FAILURE_STEPS", "2")
    settings = load_settings(budget=3000, max_failure_steps=None)
    assert (settings.budget, settings.max_failure_steps, settings.sample_share) == (3000, 2, 0.5)


def test_no_setting_is_declared_twice_where_one_default_would_hide_the_other():
    names = [name for group in Settings.__bases__ for name in group.model_fields]
    assert sorted(names) == sorted(Settings.model_fields)


def test_a_key_in_the_environment_does_not_choose_a_model(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-test")
    assert load_settings().judge == "offline"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("judge: offline\nbudgte: 5\n", r"trajeval.yaml:2: unknown key budgte. Did you mean budget\?"),
        ("services:\n  shop:\n    polcy: p\n", r"trajeval.yaml:3: .*Did you mean policy\?"),
        ("\njudge: gpt\n", r"trajeval.yaml:2: judge: 'gpt' is not a judge"),
        ("budget: 5000\nbudget: 6000\n", r"trajeval.yaml:2: budget appears twice"),
        ("judge: [\n", r"trajeval.yaml:2: not valid YAML"),
        ("- judge\n", r"trajeval.yaml:1: expected keys and values"),
        ("a: &a [*a]\n", r"more than 500,000 values"),
    ],
)
def test_a_mistake_in_the_file_names_its_line(config, text, message):
    config.write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(config, encoding):
    config.write_bytes("budget: 2000\r\n".encode(encoding))
    assert load_settings().budget == 2000


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("TRAJEVAL_BUDGTE", "1", r"Did you mean TRAJEVAL_BUDGET\?"), ("TRAJEVAL_BUDGET", "lots", "^TRAJEVAL_BUDGET: ")],
)
def test_a_mistake_in_a_variable_names_it(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        load_settings()


def test_the_variables_of_a_kubernetes_service_are_not_mistakes(monkeypatch):
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT", "PORT_4317_TCP_ADDR"):
        monkeypatch.setenv(f"TRAJEVAL_{name}", "1")
    monkeypatch.setenv("TRAJEVAL_PRICES", "{local: {input: 1, output: 2}}")
    assert load_settings().prices["local"].output == 2


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "t.yaml").write_text("policy: p.yaml\nrules: retail\nservices: {shop: {policy: q.yaml}}")
    settings = load_settings(tmp_path / "t.yaml")
    assert (settings.policy, settings.rules) == (tmp_path / "p.yaml", "retail")
    assert settings.for_service("shop").policy == tmp_path / "q.yaml"


def test_one_providers_key_is_not_sent_to_another():
    services = {"shop": {"judge": "anthropic:b"}, "bank": {"judge": "openai:c"}}
    settings = load_settings(judge="openai:a", judge_api_key="secret", services=services)
    assert settings.for_service("shop").judge_api_key is None
    assert settings.for_service("bank").judge_api_key.get_secret_value() == "secret"


def test_a_service_that_alone_names_a_model_keeps_the_shared_address():
    services = {"shop": {"judge": "openai:local"}}
    shop = load_settings(judge_url="http://models.test/v1", judge_api_key="k", services=services).for_service("shop")
    assert (shop.judge_url, shop.judge_api_key.get_secret_value()) == ("http://models.test/v1", "k")
    assert load_settings(judge_api_key="whose?", services=services).for_service("shop").judge_api_key is None


def test_a_value_that_starts_with_a_tilde_need_not_be_a_path(config):
    config.write_text("encryption_key: ~Zq81x\nstore: ~no-such-user/verdicts")
    settings = load_settings()
    assert (settings.revealed_key(), settings.store) == ("~Zq81x", Path("~no-such-user/verdicts"))


def test_a_tilde_is_the_home_folder_wherever_the_path_is_given(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TRAJEVAL_DATA_DIR", "~/data")
    config.write_text("policy: ~/policy.yaml")
    settings = load_settings(store=Path("~/store"), services={"shop": {"rules": "~/rules"}})
    paths = [settings.data_dir, settings.policy, settings.store, Path(settings.for_service("shop").rules)]
    assert paths == [tmp_path / name for name in ("data", "policy.yaml", "store", "rules")]


def test_a_profile_that_is_not_beside_the_file_is_not_taken_from_the_working_directory(config, tmp_path):
    Path("own.yaml").write_text("extends: default")
    (tmp_path / "deploy").mkdir()
    (tmp_path / "deploy" / config).write_text("rules: own.yaml")
    assert load_settings(tmp_path / "deploy" / config).rules == str(tmp_path / "deploy" / "own.yaml")


def test_json_in_a_variable_may_be_indented_with_tabs(monkeypatch):
    monkeypatch.setenv("TRAJEVAL_PRICES", '{\n\t"local": {"input": 1, "output": 2}\n}')
    assert load_settings().prices["local"].output == 2


@pytest.mark.parametrize("text", ["{a: 2026-13-45}", "{a: [", "[" * 5000], ids=["date", "open", "deep"])
def test_a_map_that_cannot_be_read_is_a_mistake(monkeypatch, text):
    monkeypatch.setenv("TRAJEVAL_PRICES", text)
    with pytest.raises(ConfigError, match="prices: not a valid list or map"):
        load_settings()


@pytest.mark.parametrize("key", ["judge_timeout_seconds", "worker_timeout_seconds"])
def test_a_timeout_too_long_for_the_system_to_wait_is_refused(key):
    with pytest.raises(ConfigError, match=f"{key}: .* 86400"):
        load_settings(**{key: "inf"})


def server_of(settings):
    return settings.judge_url, settings.judge_api_key and settings.judge_api_key.get_secret_value()


@pytest.mark.parametrize("variable", [None, "offline", "anthropic:other"])
@pytest.mark.parametrize("flag", [None, "offline", "anthropic:other", "openai:other"])
def test_an_address_and_key_stay_with_their_provider_whatever_judge_overrides_it(config, monkeypatch, variable, flag):
    config.write_text(
        "judge: openai:m\njudge_url: http://models.test/v1\njudge_api_key: k\n"
        "services: {bank: {judge: 'anthropic:m'}, shop: {judge: 'openai:small'}, blog: {budget: 9000}}"
    )
    monkeypatch.setenv("TRAJEVAL_JUDGE", variable or "")
    settings = load_settings(judge=flag)
    for own in map(settings.for_service, (None, "bank", "shop", "blog")):
        assert server_of(own) == (("http://models.test/v1", "k") if own.judge.startswith("openai") else (None, None))


def test_a_key_from_a_variable_is_for_the_judge_in_the_file(config, monkeypatch):
    config.write_text("judge: openai:m")
    monkeypatch.setenv("TRAJEVAL_JUDGE_API_KEY", "k")
    assert server_of(load_settings()) == (None, "k")
    assert server_of(load_settings(judge="anthropic:m")) == (None, None)


def test_an_address_that_is_set_with_no_model_serves_the_one_that_a_flag_names(config):
    config.write_text("judge_url: http://models.test/v1\njudge_api_key: k")
    assert server_of(load_settings(judge="openai:m")) == ("http://models.test/v1", "k")


@pytest.mark.parametrize(
    ("file", "variables", "flag"),
    [
        ("judge: anthropic:m", {"JUDGE_URL": "http://models.test"}, "openai:m"),
        ("judge_url: http://models.test", {"JUDGE": "openai:m"}, "anthropic:m"),
        ("judge_url: http://models.test\nservices: {shop: {judge: 'openai:m'}}", {}, "anthropic:m"),
        ("services: {shop: {judge_url: 'http://models.test'}}", {"JUDGE": "openai:m"}, "anthropic:m"),
    ],
)
def test_an_address_that_could_be_for_two_providers_is_a_mistake(config, monkeypatch, file, variables, flag):
    config.write_text(file)
    for name, value in variables.items():
        monkeypatch.setenv(f"TRAJEVAL_{name}", value)
    with pytest.raises(ConfigError, match=r"judge_url: .* could be for \w+ or for \w+\. Set it beside its judge"):
        load_settings(judge=flag)


def test_an_address_given_with_the_offline_judge_is_not_lost_to_the_model_that_it_overrides(config):
    config.write_text("judge: anthropic:m\nservices: {shop: {judge: 'openai:s'}}")
    with pytest.raises(ConfigError, match=r"judge_url: .* could be for anthropic or for openai"):
        load_settings(judge="offline", judge_url="http://models.test")


def test_going_offline_leaves_a_weaker_sources_address_with_its_provider(config, monkeypatch):
    config.write_text("judge: anthropic:m\nservices: {shop: {judge: 'openai:s'}}")
    monkeypatch.setenv("TRAJEVAL_JUDGE_URL", "http://models.test")
    assert server_of(load_settings(judge="offline").for_service("shop")) == (None, None)


def test_a_key_that_could_be_a_services_is_not_given_to_another_provider(config):
    config.write_text("judge_api_key: k\nservices: {shop: {judge: 'openai:s'}}")
    with pytest.raises(ConfigError, match=r"judge_api_key: .* could be for anthropic or for openai"):
        load_settings(judge="anthropic:m")


@pytest.mark.parametrize(("address", "key"), [("https://public.test", None), (None, None), ("http://models.test", "k")])
def test_where_only_services_name_models_the_key_goes_only_to_the_shared_address(address, key):
    services = {"shop": {"judge": "openai:s"}, "bank": {"judge": "anthropic:b", "judge_url": address}}
    settings = load_settings(judge_url="http://models.test", judge_api_key="k", services=services)
    assert server_of(settings.for_service("shop")) == ("http://models.test", "k")
    assert server_of(settings.for_service("bank")) == (address, key)


@pytest.mark.parametrize("judge", ["llama3", "openai:"])
def test_a_judge_that_is_overridden_must_still_be_one(config, monkeypatch, judge):
    config.write_text(f"judge_url: http://models.test\njudge: '{judge}'")
    with pytest.raises(ConfigError, match=r"trajeval.yaml.*2.* is not a judge"):
        load_settings(judge="openai:m")
    config.write_text("judge: offline")
    monkeypatch.setenv("TRAJEVAL_JUDGE", judge)
    with pytest.raises(ConfigError, match=r"^TRAJEVAL_JUDGE: .* is not a judge"):
        load_settings(judge="openai:m")


def test_an_address_from_a_variable_leaves_another_providers_service_alone(config, monkeypatch):
    config.write_text("judge: openai:m\nservices: {bank: {judge: 'anthropic:m'}}")
    monkeypatch.setenv("TRAJEVAL_JUDGE_URL", "http://models.test")
    settings = load_settings()
    assert (settings.judge_url, settings.for_service("bank").judge_url) == ("http://models.test", None)


def test_a_services_own_key_does_not_follow_the_shared_judge_to_another_provider(config):
    config.write_text("judge: openai:m\nservices: {shop: {judge_url: 'http://shop.test', judge_api_key: k}}")
    assert server_of(load_settings(judge="openai:other").for_service("shop")) == ("http://shop.test", "k")
    assert server_of(load_settings(judge="anthropic:m").for_service("shop")) == (None, None)


@pytest.mark.parametrize("shop", [{"judge": "openai:s"}, EvaluationSettings(judge="openai:s")])
def test_a_service_gets_the_strongest_of_its_providers_values(config, shop):
    config.write_text("judge: openai:m\njudge_url: http://old.test\njudge_api_key: k")
    settings = load_settings(judge="offline", judge_url="http://new.test", services={"shop": shop})
    assert server_of(settings.for_service("shop")) == ("http://new.test", None)


@pytest.mark.parametrize(
    ("file", "variable", "key"),
    [
        ("judge: openai:m\njudge_url: http://old.test\njudge_api_key: k", "", None),
        ("judge: openai:m\njudge_url: http://old.test", "k", None),
        ("judge: openai:m\njudge_api_key: k", "", None),
        ("judge: openai:m\njudge_url: http://new.test/\njudge_api_key: k", "", "k"),
        ("judge: openai:m", "k", "k"),
    ],
)
def test_a_key_does_not_follow_a_flag_from_the_address_that_it_was_set_for(config, monkeypatch, file, variable, key):
    config.write_text(file)
    monkeypatch.setenv("TRAJEVAL_JUDGE_API_KEY", variable)
    assert server_of(load_settings(judge_url="http://new.test")) == ("http://new.test", key)


@pytest.mark.parametrize("judge", [{}, {"judge": "openai:s"}])
@pytest.mark.parametrize(
    ("shared", "own"), [(None, "http://b.test"), ("http://a.test", "http://b.test"), ("http://a.test", None)]
)
def test_a_service_with_its_own_address_does_not_get_the_shared_key(judge, shared, own):
    services = {"shop": judge | {"judge_url": own}, "blog": judge | {"judge_url": shared}}
    settings = load_settings(judge="openai:m", judge_url=shared, judge_api_key="k", services=services)
    assert server_of(settings.for_service("shop")) == (own, None)
    assert server_of(settings.for_service("blog")) == (shared, "k")


@pytest.mark.parametrize("shared", ["offline", "openai:m"])
def test_a_services_key_does_not_go_to_an_address_from_a_flag(config, shared):
    config.write_text(f"judge: {shared}\nservices: {{shop: {{judge: 'openai:s', judge_api_key: k}}}}")
    assert server_of(load_settings().for_service("shop")) == (None, "k")
    assert server_of(load_settings(judge_url="http://new.test").for_service("shop")) == ("http://new.test", None)


def test_a_bad_address_that_only_a_service_uses_is_reported_where_it_was_set(config, monkeypatch):
    config.write_text("judge: openai:m\nservices: {shop: {judge: 'openai:s'}}")
    monkeypatch.setenv("TRAJEVAL_JUDGE_URL", "models")
    with pytest.raises(ConfigError, match=r"^TRAJEVAL_JUDGE_URL: "):
        load_settings(judge="offline")


@pytest.mark.parametrize("key", ["store", "policy", "rules"])
@pytest.mark.parametrize("path", ["~a\0b", "runs\0"])
def test_a_path_with_a_nul_is_a_mistake(key, path):
    with pytest.raises(ConfigError, match=f"{key}: a path cannot hold a NUL"):
        load_settings(**{key: path})


def test_a_settings_file_with_the_other_suffix_is_not_ignored(config):
    config.with_suffix(".yml").write_text("max_usd_per_day: 1")
    with pytest.raises(ConfigError, match=r"trajeval\.yml.*Rename it"):
        load_settings()
