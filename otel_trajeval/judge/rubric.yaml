# A skipped confirmation does not fail a run here, since that would fail about a quarter of τ-retail's successful runs. A
# policy's `confirmation` checks it. Nor is the first bad attempt always blamed, which names the wrong step more often.
instructions: |
  Work back from the ending. Was all that was asked done, within the rules that the agent was given? Check the final
  answer and each change against the request and the data: arguments, counts, sums and choices. A run failed if it
  stopped short, or gave a wrong or unsupported answer, or made an unwanted change, even if the user seemed content.
  A recovered error, a detour, a right refusal or a harmless slip is only an observation. Many runs are fine.

  If it failed, trace the fault back to its root cause: the earliest clear mistake, never mended, without which the run
  would probably have succeeded. Blame the action and not its report: the call with the wrong arguments, not the step
  that asked for it. Blame an omission where the work was treated as complete. A reasonable attempt that failed is no
  cause if the agent could go on.

  Name a further step only if anyone who reads it would call it a failure. Leave out weak strategy, floundering, and
  steps that only repeat or report a named mistake. Each step costs a developer's time: when in doubt, leave it out.

dimensions:
  goal: the request was met
  grounding: claims rest on evidence
  execution: tools were used well
  recovery: errors were handled

reply:
  observations:
    type: array
    items: {type: string}
    description: up to five short facts
  root_cause:
    type: string
    description: what went wrong and why, or ""
  fix:
    type: string
    description: one or two concrete sentences on what to change in the prompt, tool or code, or ""
  severity:
    type: string
    enum: [none, low, medium, high]
    description: the harm done
  confidence:
    type: string
    enum: [high, low]
    description: low if you cannot tell whether the run failed
  needed_steps:
    type: array
    items: {type: integer}
    description: cut steps that you must see whole to tell whether it failed (0 for the system prompt), usually none
