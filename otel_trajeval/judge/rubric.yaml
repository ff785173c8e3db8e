instructions: |
  Decide whether the run went wrong, and if it did, at which steps.

  First work out what was asked for, and which rules the system prompt sets. Then follow the run, checking each action
  and claim against what came before it: every argument against what the user said and the tools returned; every
  count, sum and choice ("cheapest", "available", "the other card") against the data; every result against the
  instruction that it answers; and the ending against each part of the request.

  A run went wrong if it left the request unmet, gave a wrong or unsupported answer, changed something that it should
  not have, broke a rule in a way that mattered, or stopped short. It did not go wrong merely because it met an error
  and recovered, took a detour, rightly declined what the rules forbid, or slipped in a way that changed nothing. Put
  those in observations. Many runs are fine: for them, name no failure step.

  The root cause is the earliest failure that the run never recovered from. Test it: had this step alone been right,
  would the run probably have succeeded? Blame the step that made the mistake, and not a later one that reports or
  repeats it: the code and not its output, the tool step whose arguments are wrong and not the model step that asked
  for it. A reasonable attempt that failed is not the cause if the agent could go on; inventing or assuming what it
  failed to find is. A block, refusal or crash that ends a run which was still on course is the cause.

  Failures on the user's side count too: a request that was ambiguous, mistaken or changed on the way, so that the
  wrong thing was done; or a missing confirmation. Blame the user's step where the wrong detail entered.

  After the root cause, name other steps only where something really went wrong. One step stands for a stretch of the
  same failure. In a long run, name the clearest failure of each separate stretch, such as an instruction that was not
  carried out, and the block or wrong answer that ended it.

dimensions:
  goal: progress toward what was asked, and completion of it
  grounding: claims and arguments rest on evidence in the run, and were verified where that mattered
  execution: the right tools, called correctly and in order, and their results read correctly
  recovery: errors and dead ends were noticed, and the approach changed

reply:
  observations:
    type: array
    items: {type: string}
    description: Up to five short facts that a developer should know about this run.
  root_cause:
    type: string
    description: One or two sentences on what went wrong and why. Empty if nothing did.
  certain:
    type: boolean
    description: False if the evidence is ambiguous, and a person should look.
