import genai_prices
import pytest

from otel_trajeval.model import Usage
from otel_trajeval.prices import cost_of


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gpt-4o", "gemini-2.5-pro"])
@pytest.mark.parametrize("input_tokens", [0, 1234, 200_000, 200_001, 900_000])
def test_a_cost_is_the_price_lists_own_on_either_side_of_a_tier(model, input_tokens):
    listed = genai_prices.calc_price(genai_prices.Usage(input_tokens=input_tokens, output_tokens=567), model)

    assert cost_of(model, Usage(input_tokens, 567), {}) == float(listed.total_price)
