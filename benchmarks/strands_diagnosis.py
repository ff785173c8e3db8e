"""Run by strands-agents-evals' own Python: diagnoses the spans on stdin, with the model at the URL given."""

import json
import logging
import sys

if __name__ == "__main__":
    from strands.models.openai import OpenAIModel
    from strands_evals.detectors import diagnose_session
    from strands_evals.mappers import GenericGenAISessionMapper

    logging.disable(logging.WARNING)  # It warns of every chunk.
    model = OpenAIModel(client_args={"base_url": sys.argv[1], "api_key": "unused"}, model_id="mock", stream=False)
    for line in sys.stdin:
        spans = json.loads(line)
        session = GenericGenAISessionMapper().map_to_session(spans, "benchmark")
        diagnose_session(session, model=model)
        print(sum(len(trace.spans) for trace in session.traces), flush=True)
