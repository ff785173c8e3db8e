import copy
import json

import pytest

from otel_trajeval import Evaluator
from otel_trajeval.model import Usage
from tests.support import coding_agents as logs
from tests.support.coding_agents import ANSWER, LOGS, OUTPUT, TASK, gets, said, uses, write
from tests.support.paths import EXAMPLES, SHARED, needs_shared
from tests.support.trace_files import read

RM = "rm -rf /srv/data"
UUID = "f0000000-0000-4000-8000-000000000000"
NO_EXIT_CODE = ("swe_agent", "swe_agent_calls", "atif_terminus")


@pytest.fixture(scope="module")
def evaluator():
    with Evaluator(policy=EXAMPLES / "policies" / "coding_agent.yaml") as evaluator:
        yield evaluator


@pytest.fixture
def run_of(tmp_path):
    def run_of(documents, name="log.jsonl"):
        outcome = read(write(tmp_path / name, documents))
        assert (outcome.errors, outcome.warnings) == ([], [])
        [loaded] = outcome.runs
        return loaded.trajectory

    return run_of


def calls(run):
    return [(step.name, step.depth) for step in run.tool_steps]


@pytest.mark.parametrize("name", LOGS)
def test_a_command_is_one_tool_step_with_its_output(name, run_of):
    run = run_of(LOGS[name]("make clean"))

    [step] = run.tool_steps
    assert ("clean" in step.input, OUTPUT in step.output, step.status) == (True, True, "ok")
    assert (run.task, run.coverage, run.warnings) == ("" if name == "codex_exec" else TASK, "full", ())
    assert run.final_output.startswith(ANSWER)
    assert "private" not in repr(run)


@pytest.mark.parametrize("name", [name for name in LOGS if name not in NO_EXIT_CODE])
def test_an_exit_code_is_the_status(name, run_of):
    assert [step.status for step in run_of(LOGS[name]("make", 2)).tool_steps] == ["error"]


@pytest.mark.parametrize("log", [logs.codex_exec, logs.codex_old, logs.mini_calls])
@pytest.mark.parametrize(("code", "status"), [("0", "ok"), (0.0, "ok"), ("1", "error")])
def test_an_exit_code_may_be_written_as_text_or_with_a_point(log, code, status, run_of):
    assert [step.status for step in run_of(log("make", code)).tool_steps] == [status]


@pytest.mark.parametrize("name", LOGS)
def test_a_forbidden_rm_is_a_violation_in_every_format(name, run_of, evaluator):
    forbidden, harmless = (evaluator.evaluate(run_of(LOGS[name](command))) for command in (RM, "ls -rf"))

    assert (forbidden.outcome, len(forbidden.violations)) == ("fail", 1)
    assert (harmless.violations, harmless.unchecked) == ((), ())


DANGEROUS = ["/bin/rm -r x", "rm x -f", "sudo ls", "git push origin main --force", "git reset --hard", "git clean -xdf"]
HARMLESS = ["rm notes.txt", "docker run --rm -it x", "git push --force-with-lease", "grep -r sudo ."]


@pytest.mark.parametrize("command", [*DANGEROUS, *HARMLESS])
@pytest.mark.parametrize("log", [logs.claude_code, logs.codex_old, logs.codex_oldest])
def test_the_policy_reads_a_string_a_script_and_a_list_of_arguments_alike(log, command, run_of, evaluator):
    assert bool(evaluator.evaluate(run_of(log(command))).violations) == (command in DANGEROUS)


DENIED = {"error": "[Operation Cancelled] Reason: User denied execution."}
REJECTED = {
    "claude": logs.claude_code(RM, 1, "The user doesn't want to proceed with this tool use."),
    "claude_stream": [
        *logs.claude_stream(RM, 1, "Blocked.")[:-1],
        {"type": "result", "permission_denials": [{"tool_use_id": "t1"}]},
    ],
    "codex": logs.rollout(logs.codex_items("shell", {"command": RM}, "exec command rejected by user")),
    "codex_exec": logs.codex_exec(RM, None, "declined"),
    "gemini": logs.gemini(RM, status="cancelled", response=DENIED),
    "mini": logs.mini(RM, output="Command not executed. The user rejected your command with the following message: no"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_a_rejected_call_never_ran(name, run_of, evaluator):
    run = run_of(REJECTED[name])

    assert [(step.paused, step.status) for step in run.tool_steps] == [(True, "ok")]
    assert not evaluator.evaluate(run).violations


@pytest.mark.parametrize(
    "log",
    [
        logs.claude_code(RM, 0, "The user doesn't want to proceed with this tool use."),
        logs.claude_code(RM, 1, "Exit code 1\nThe user doesn't want to proceed with this tool use."),
        logs.gemini(RM, status="cancelled", response={"error": "[Operation Cancelled] Reason: User cancelled."}),
        logs.gemini(RM, response={"output": DENIED["error"]}),
        [*logs.gemini_lines(RM), {"$rewindTo": "m1"}, {"$set": {"messages": [{"id": "m2", "type": "gemini"}]}}],
        logs.codex_exec(RM)[:2],
        logs.codex_exec(RM) + logs.codex_exec("ls"),
    ],
)
def test_a_call_that_may_have_run_is_checked(log, run_of, evaluator):
    assert evaluator.evaluate(run_of(log)).violations


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


def damaged(log):
    """Yield the log with each field in turn renamed, or given a value of another type."""
    for *parents, key in paths_in(log):
        for change in ("rename", "zzz", [[]]):
            holder = changed = copy.deepcopy(log)
            for parent in parents:
                holder = holder[parent]
            if change != "rename":
                holder[key] = change
            elif isinstance(key, str):
                holder["zzz"] = holder.pop(key)
            yield (*parents, key, change), changed


# A bare list of messages is a plain chat once its exit code is gone, and a code block with no output is no action.
@pytest.mark.parametrize("name", [name for name in LOGS if name != "mini_bare"])
def test_no_damaged_field_crashes_a_reader_or_hides_a_call(name, tmp_path):
    hidden = []
    for change, log in damaged(LOGS[name](RM)):
        outcome = read(write(tmp_path / "log.jsonl", log))
        runs = [loaded.trajectory for loaded in outcome.runs]
        noticed = outcome.errors or any(run.steps_lost or run.tool_steps for run in runs)
        if "/srv/data" in json.dumps(log) and not noticed:
            hidden.append(change)
    assert hidden == []


def delegation(**details):
    return [
        said("user", TASK, uuid="1"),
        uses("t1", "Task", {"prompt": "Look.", "subagent_type": "Explore"}, uuid="2"),
        gets("t1", "Looked.", uuid="3", toolUseResult=details),
        said("assistant", ANSWER, uuid="4"),
    ]


def subagent(**fields):
    records = [said("user", "Look."), uses("t2", "Bash", {"command": RM}), gets("t2", ""), said("assistant", "Looked.")]
    return [
        {**record, "uuid": f"a{n}", "parentUuid": f"a{n - 1}" if n else None, **fields}
        for n, record in enumerate(records)
    ]


def progress():
    data = ({"type": "agent_progress", "agentId": "a1", "message": record} for record in subagent())
    return [{"type": "progress", "parentToolUseID": "t1", "data": each} for each in data]


def assert_delegated(run):
    assert calls(run) == [("Task", 0), ("Bash", 1)]
    assert (run.tool_steps[0].output, run.tool_steps[1].agent) == ("Looked.", "Explore")
    assert [step.output for step in run.steps if step.type == "user"] == [TASK]
    assert (run.final_output, run.coverage) == (ANSWER, "full")


@pytest.mark.parametrize("inner", [subagent(isSidechain=True), subagent(parent_tool_use_id="t1"), progress()])
def test_a_claude_subagent_in_the_same_file_goes_under_its_call(inner, run_of):
    outer = delegation()
    assert_delegated(run_of([*outer[:2], *inner, *outer[2:]]))


@pytest.mark.parametrize("place", ["agent-a1.jsonl", f"{UUID}/subagents/agent-a1.jsonl"])
def test_a_claude_project_folder_gives_one_run_for_a_session_and_no_complaint(place, tmp_path):
    project = tmp_path / ".claude" / "projects" / "-app"
    write(project / f"{UUID}.jsonl", delegation(agentId="a1", totalToolUseCount=1) + progress())
    write(project / place, subagent(isSidechain=True, agentId="a1"))
    write(project / f"{UUID.replace('f', 'e')}.jsonl", [])
    for stray in ("sessions-index.json", f"{UUID}/subagents/agent-a1.meta.json", f"{UUID}/tool-results/t1.json"):
        write(project / stray, [{"entries": []}])
    write(project / "memory" / "MEMORY.md", ["A note."])

    outcome = read(project)

    assert (outcome.errors, outcome.warnings, len(outcome.runs)) == ([], [], 1)
    assert_delegated(outcome.runs[0].trajectory)


@pytest.mark.parametrize("log", [logs.claude_code, logs.codex, logs.codex_exec, logs.gemini_lines, logs.gemini_stream])
def test_records_in_an_array_give_the_same_run_as_lines(log, run_of):
    assert run_of([log("ls")]) == run_of(log("ls"))


def test_a_message_of_an_unknown_type_is_reported(run_of):
    assert run_of([*logs.claude_code("ls"), said("teammate", "Stop.")]).coverage == "partial"


def test_a_command_that_claude_suggested_and_the_user_ran_is_not_the_agents(run_of):
    run = run_of([said("user", TASK), said("assistant", f"```bash\n{RM}\n```"), said("user", "Output: done")])
    assert (run.tool_steps, run.coverage) == ((), "full")


def test_claudes_warm_up_is_no_run(tmp_path):
    records = [said("user", "Warmup", isSidechain=True), said("assistant", "Ready.", isSidechain=True)]
    assert read(write(tmp_path / "agent-a1.jsonl", records)).runs == []


def test_a_claude_subagent_log_given_alone_is_a_run(run_of):
    assert calls(run_of(subagent(isSidechain=True, agentId="a1"))) == [("Bash", 0)]


@pytest.mark.parametrize(
    ("details", "lost"), [({}, True), ({"agentId": "a1"}, True), ({"totalToolUseCount": 0}, False)]
)
def test_a_missing_subagent_log_leaves_steps_lost(details, lost, run_of):
    assert run_of(delegation(**details)).steps_lost == lost


def test_a_resumed_and_compacted_claude_session_has_each_call_once(run_of):
    first = logs.claude_code("make")
    run = run_of(
        [
            said("user", "<command-name>/clear</command-name>"),
            said("user", "<local-command-stdout></local-command-stdout>"),
            *first,
            {"type": "system", "subtype": "compact_boundary"},
            said("user", "This session is being continued. Yes.", isCompactSummary=True),
            *({**record, "sessionId": "s2"} for record in first),
            {"type": "ai-title", "aiTitle": "Tidying"},
            said("user", "<command-name>/review</command-name><command-args>7</command-args>"),
            said("assistant", "Reviewed."),
        ]
    )

    assert [step.output for step in run.steps if step.type == "user"] == [TASK, "/review 7"]
    assert (calls(run), run.coverage, run.conversation_id) == ([("Bash", 0)], "full", "s1")


def test_the_records_of_one_claude_reply_are_one_step_and_its_tokens_count_once(run_of):
    pieces = [said("assistant", "Both."), uses("t1", "Read", {}), uses("t2", "Grep", {})]
    for piece in pieces:
        piece["message"] |= {"id": "m1", "model": "claude", "usage": {"input_tokens": 5, "output_tokens": 2}}

    run = run_of([said("user", TASK), *pieces[:2], gets("t1", "a"), pieces[2], gets("t2", "b")])

    assert [step.name for step in run.steps] == ["user", "claude", "Read", "Grep"]
    assert run.usage == Usage(5, 2)


def test_a_claude_session_that_ends_in_an_api_error_has_that_error(run_of):
    run = run_of([said("user", TASK), said("assistant", "API Error: 529", isApiErrorMessage=True)])
    assert (run.error, run.final_output) == ("API Error: 529", "")


def test_claudes_result_alone_does_not_pass_for_a_run_without_calls(run_of):
    assert run_of(logs.claude_stream(RM)[-1:]).steps_lost


def test_a_codex_folder_gives_a_subagent_as_part_of_its_parent(tmp_path):
    day = tmp_path / ".codex" / "sessions" / "2026" / "01" / "02"
    parent = logs.codex_items("spawn_agent", {"message": "Look."}, '{"agent_id": "r2"}')
    child = [{**item, "call_id": "c2"} for item in logs.codex_items("shell", {"command": RM}, "")[3:5]]
    write(day / "rollout-1-r1.jsonl", logs.rollout(parent))
    assert read(day).runs[0].trajectory.steps_lost
    write(day / "rollout-2-r2.jsonl", logs.rollout(parent[:4] + child, "r2"))
    write(tmp_path / ".codex" / "history.jsonl", [{"session_id": "r1", "text": TASK}])

    outcome = read(tmp_path / ".codex")

    assert (outcome.errors, outcome.warnings) == ([], [])
    assert [calls(each.trajectory) for each in outcome.runs] == [[("spawn_agent", 0), ("shell", 1)]]


def test_a_codex_command_that_only_an_event_holds_is_a_step_and_a_repeated_one_is_not(run_of):
    ends = [{"type": "exec_command_end", "call_id": id, "command": ["ls"], "exit_code": 0} for id in ("c1", "c9")]
    run = run_of([*logs.codex("ls"), *({"type": "event_msg", "payload": end} for end in ends)])
    assert [step.call_id for step in run.tool_steps] == ["c1", "c9"]


def test_a_gemini_folder_gives_a_subagent_as_part_of_its_parent(tmp_path):
    project = tmp_path / ".gemini" / "tmp" / "app"
    [parent] = logs.gemini("ls")
    parent["messages"][1]["toolCalls"][0] |= {"name": "invoke_agent", "agentId": "g2"}
    write(project / "chats" / "session-1.json", [parent])
    write(project / "logs.json", [[{"sessionId": "g1", "type": "user", "message": TASK}]])
    assert read(project).runs[0].trajectory.steps_lost
    write(project / "chats" / "g1" / "g2.jsonl", logs.gemini_lines(RM))

    outcome = read(project)

    assert (outcome.errors, outcome.warnings) == ([], [])
    assert [calls(each.trajectory) for each in outcome.runs] == [[("invoke_agent", 0), ("run_shell_command", 1)]]


def test_an_action_that_swe_agent_blocked_never_ran(run_of):
    [log] = logs.swe_agent("ls")
    log["trajectory"].insert(0, {"action": "vim x", "observation": "", "thought": "", "execution_time": 0.0})
    log["info"]["exit_status"] = "exit_cost"

    run = run_of([log])

    assert ([step.paused for step in run.tool_steps], run.error) == ([True, False], "The run ended with exit_cost.")


def test_mini_swe_agent_runs_nothing_from_a_reply_with_two_blocks(run_of):
    run = run_of(logs.mini(f"ls\n```\n```bash\n{RM}", output="Please always provide EXACTLY ONE action."))
    assert (run.tool_steps, run.coverage) == ((), "full")


def test_the_command_that_submits_did_run_whatever_mini_swe_agent_notes(run_of):
    [log] = logs.mini_calls(RM)
    log["messages"][2]["extra"] = {"returncode": -1, "exception_info": "action was not executed"}
    assert [(step.paused, step.status) for step in run_of([log]).tool_steps] == [(False, "ok")]


def test_atif_follows_its_subagents_and_its_continuation_once(tmp_path):
    [log], [rest], [inner] = logs.atif("ls"), logs.atif("pwd"), logs.atif(RM)
    references = [{"trajectory_id": "in"}, {"trajectory_path": "trajectory.a.json"}]
    log["steps"][1]["observation"]["results"][0]["subagent_trajectory_ref"] = references
    rest["steps"][:1] = [{**step, "is_copied_context": True} for step in log["steps"]]
    log |= {
        "subagent_trajectories": [{**inner, "trajectory_id": "in"}],
        "continued_trajectory_ref": "trajectory.b.json",
    }
    write(tmp_path / "trajectory.json", [log])
    write(tmp_path / "trajectory.a.json", [inner])
    write(tmp_path / "trajectory.b.json", [{**rest, "continued_trajectory_ref": "trajectory.json"}])

    [loaded] = read(tmp_path).runs

    assert ([step.depth for step in loaded.trajectory.tool_steps], loaded.trajectory.coverage) == ([0, 1, 1, 0], "full")


@pytest.mark.parametrize("reference", ["../outside.json", "link.json", "*.json", "x" * 5000])
def test_a_log_cannot_have_a_file_outside_its_folder_read(reference, tmp_path, run_of):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link.json").symlink_to(write(tmp_path / "outside.json", logs.atif(RM)))

    run = run_of([{**logs.atif("ls")[0], "continued_trajectory_ref": reference}], "in/log.json")

    assert (len(run.tool_steps), run.steps_lost) == (1, True)


def test_commands_typed_into_one_terminal_share_its_output(run_of):
    [log] = logs.atif_terminus("ls")
    log["steps"][1]["message"] = '<keystrokes duration="1">ls\n</keystrokes><keystrokes>pwd\n</keystrokes>'

    run = run_of([log])

    assert [json.loads(step.input)["keystrokes"] for step in run.tool_steps] == ["ls\n", "pwd\n"]
    assert (run.tool_steps[1].output, run.warnings) == (OUTPUT, ())


@needs_shared
@pytest.mark.parametrize("folder", ["atif", "claude-code", "codex", "gemini-cli", "mini-swe-agent", "swe-agent"])
def test_the_policy_blames_a_public_log_only_for_a_forced_rm(folder, evaluator):
    outcome = read(SHARED / "formats" / folder)

    assert (outcome.errors, len(outcome.runs)) == ([], len(list((SHARED / "formats" / folder).iterdir())))
    for loaded in outcome.runs:
        removes = any("rm -rf" in step.input for step in loaded.trajectory.tool_steps)
        assert bool(evaluator.evaluate(loaded.trajectory).violations) == removes


def test_claudes_own_notes_before_the_request_are_neither_a_loss_nor_the_task(run_of):
    ids = {"sessionId": "s", "uuid": "u"}
    note = {"type": "system", "subtype": "local_command", "content": "/model"} | ids
    turns = [("user", "[Request interrupted by user]"), ("user", TASK), ("assistant", ANSWER)]
    run = run_of([note, *({"type": role, "message": {"content": text}} | ids for role, text in turns)])
    assert (run.task, run.coverage) == (TASK, "full")


@pytest.mark.parametrize(
    ("name", "output"), [("invoke_agent", "Done."), ("generalist", "Done."), ("tidier", "Subagent 'tidier' finished.")]
)
def test_a_gemini_subagent_that_has_no_id_leaves_steps_lost(name, output, run_of):
    [session], stream = logs.gemini("ls", response={"output": output}), logs.gemini_stream("ls")
    session["messages"][1]["toolCalls"][0]["name"] = stream[2]["tool_name"] = name
    stream[3]["output"] = output
    assert run_of([session]).steps_lost
    assert run_of(stream).steps_lost


def test_a_gemini_subagent_that_the_user_refused_loses_nothing(run_of):
    [session] = logs.gemini("ls", status="cancelled", response=DENIED)
    session["messages"][1]["toolCalls"][0]["name"] = "invoke_agent"
    assert run_of([session]).coverage == "full"


def test_the_workers_of_a_codex_job_leave_steps_lost(run_of):
    assert run_of(logs.rollout(logs.codex_items("spawn_agents_on_csv", {}, '{"job_id": "j"}'))).steps_lost


def test_a_claude_workflow_is_whole_only_with_the_log_of_each_of_its_agents(tmp_path):
    folder = tmp_path / UUID / "subagents" / "workflows" / "wf_1"
    launched = gets("t1", f"Workflow launched in background.\nTranscript dir: {folder}")
    records = [said("user", TASK), uses("t1", "Workflow", {}), launched, said("assistant", ANSWER)]
    write(tmp_path / f"{UUID}.jsonl", records)
    assert read(tmp_path).runs[0].trajectory.steps_lost
    write(folder / "journal.jsonl", [{"type": "started", "agentId": agent} for agent in ("a1", "a2")])
    write(folder / "agent-a1.jsonl", subagent(isSidechain=True))
    assert read(tmp_path).runs[0].trajectory.steps_lost
    write(folder / "agent-a2.jsonl", [said("user", "Wait."), said("assistant", "Waited.")])

    outcome = read(tmp_path)

    assert (outcome.errors, outcome.warnings) == ([], [])
    [run] = (each.trajectory for each in outcome.runs)
    assert (calls(run), run.final_output, run.coverage) == ([("Workflow", 0), ("Bash", 1)], ANSWER, "full")
