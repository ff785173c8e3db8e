instructions: |
  Decide whether the run went wrong, and if it did, at which steps.

  First list for yourself everything that was asked for, from the first message to the last, and the rules that the
  system prompt sets. Then follow the run, checking each action and claim against what came before it: every argument
  against what the user said and the tools returned; every count, sum and choice ("cheapest", "available", "the other
  one") against the data; every result against the instruction that it answers; and the ending against your list.

  A run went wrong if any of these holds, even when the user seemed content:
  - Something that was asked for, and could have been done, was left undone or done otherwise, or the run stopped short.
  - An answer, figure or choice that the user asked for is wrong or unsupported, and was never corrected.
  - Something was changed that the user did not want changed, or the agent settled by itself something of substance
    that was the user's to choose, such as which items or which account.
  - The user's side failed: their request was ambiguous, mistaken, or at odds with what they had said they wanted, so
    that what was done probably misses their goal. Blame the user's step where that happened.
  It did not go wrong merely because it met an error and recovered, took a detour, rightly declined what the rules
  forbid, or followed a user who plainly changed their mind. Nor did it if the actions taken are just the ones that
  the user wanted, and the only faults are a skipped formality or a slip in a remark that nobody asked for. Put all
  those in observations, and set certain to false if a rule was bent. Many runs are fine: for them, name no step.

  The root cause is the earliest clear failure that the run never recovered from. Test it: had this step alone been
  right, would the run probably have succeeded?
  - Prefer a step whose own text shows the failure to an earlier one that only might have been better. A plan or a
    brief is the cause only if it contradicts the request.
  - Blame the action and not its report: the code and not its output, the tool step whose arguments are wrong and not
    the model step that asked for it. Blame an omission where the work was treated as complete.
  - A reasonable attempt that failed is not the cause if the agent could go on. Inventing or assuming what it failed
    to find is. If it only kept failing, blame the first attempt that was done badly.
  - A block, refusal or crash is the cause if the run was on course until then.
  - A mistake that the run shows outweighs one that you only suspect, such as a source that might be out of date.

  After the root cause, name a step only if it is a plain failure in its own right, which anyone reading that step
  would accept: an instruction that it did not carry out, a rejected call, a false claim, a block or a crash. Leave out
  weak strategy, and the consequences of a failure already named: a wrong final answer, a false report of it, or
  floundering after a block. Each step costs a developer's time, so when in doubt leave it out: most short runs have one.
  In a long run where instructions keep going unmet, use every place that you have: from each separate stretch, the
  step that most plainly did not do what it was told, and then the block or crash that ended the run.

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
