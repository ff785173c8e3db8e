description: Failures that look the same in any domain. Text that only talks about an error is left alone.

rules:
  # What went wrong. These outrank the general shapes below, because they know the category.
  - id: provider_filter
    description: A model provider's content filter stopped the call.
    priority: 90
    scope: [tool, llm, agent, guardrail]
    patterns:
      - '(\A|^ +\S.*\n)[\w.]*(Error|Exception)\b.*(content[_ ]?filter|content[_ ]management[_ ]policy|ResponsibleAIPolicy|content_policy_violation)'
      - '\A(Error code: 400|\{"error").*(content_filter|content_policy_violation)'
    exclusions: '^```\w*\nTraceback'
    status: error
    categories: guardrail

  - id: service_failure
    description: A one-line result saying that a service timed out, is down or is overloaded.
    priority: 80
    max_length: 300
    patterns:
      - '\A[^\n{\[]*(timed out|timeout ?(error|exception|after|exceeded|expired)|deadline[ _]exceeded|\bETIMEDOUT\b)'
      - '\A[^\n{\[]*(connection (was )?(refused|reset|error|failed|aborted)|\bECONN(REFUSED|RESET)\b|(could not|unable to) (connect|reach))'
      - '\A[^\n{\[]*(service (is )?(temporarily |currently )?unavailable|internal server error|bad gateway|gateway time-?out)'
      - '\A[^\n{\[]*(rate[ _-]?limit(ed\b| ?error|[ _](exceeded|reached))|too many requests|quota (exceeded|exhausted))'
      - '\A[^\n{\[]*((请求|连接|服务|调用|查询|操作)(已)?超时|服务(暂时|暂)?不可用|连接(失败|被拒绝)|请求过于频繁|系统繁忙)'
      - '\A\s*\{\s*["'']error["'']\s*:.*(timed out|timeout|(["'']|(service|server|backend|upstream|database|gateway|api|system|temporarily)[ _]?(is )?(currently )?)unavailable|rate[ _]limit|超时)'
    exclusions: &advice '\A(if|when|how|why|what|to)\b|\b(means|indicates|occurs when|happens when)\b|\b(no|0|zero|none) (\w+ )?(timed out|errors?)\b|如果|表示'
    exclude_names: &readers '(\b|_)(logs?|grep|cat|tail|docs?|kb|faq|tickets?|issues|translate|summari[sz]e|think)(\b|_)'
    status: error
    categories: system_failure

  - id: access_denied
    description: A one-line result saying that the call was not allowed.
    priority: 80
    max_length: 300
    patterns:
      - '\A[^\n{\[]*((permission|access) (is |was )?denied|\b(401|403)\b\W*(client error\W*)?(unauthori[sz]ed|forbidden)|not authori[sz]ed to|invalid api[ _]key|authentication failed|blocked by (the )?(policy|guard))'
      - '\A\W*(unauthori[sz]ed|forbidden)\b'
      - '\A[^\n{\[]*(权限不足|没有权限|无权(访问|操作)|拒绝访问|访问被拒绝)'
    exclusions: *advice
    exclude_names: *readers
    status: error
    categories: guardrail

  - id: bad_arguments
    description: The tool does not exist, or refused its arguments.
    priority: 75
    max_length: 1500
    patterns:
      - '\A[^\n{\[]*(\d+ validation errors? for|ValidationError|missing \d+ required|missing required (argument|parameter|field)|unexpected keyword argument|is not a valid tool)'
      - '\A\W*(error\W+)?(invalid (argument|parameter|input|value|json)s?\b|unknown (tool|function)\b)'
      - '\A[^\n{\[]*(参数(错误|无效|不合法|缺失)|缺少(必要|必填)?参数)'
    exclusions: *advice
    exclude_names: *readers
    status: error
    categories: invalid_invocation

  # The general shapes of an error.
  - id: error_result
    description: The result opens by saying that it is an error.
    priority: 60
    patterns:
      - '\A\s*\[?(error|fatal|exception|failed|failure)\]?\s*([:!]|- |\z)'
      - '\A\s*(\[error\]|<(tool_use_)?error>)'
      - '\A\s*error (executing|running|calling|invoking|while|when|during|fetching|reading|occurred|code:)'
      - '\A\s*(an? (unexpected |internal |unknown )?(error|exception) (has )?occurred|tool (call |execution )?(failed|error)|(failed|unable) to \w)'
      - '\A\s*(?-i:[\w.]*[a-zA-Z](Error|Exception))(:|\(|\s*\z)'
      - '\A\s*(HTTP(/[\d.]+)?( error)?|status( code)?:?) [45]\d\d\b[^\n]*\s*\z'
      - '\A\s*Traceback \(most recent call last\):'
      - '\A\s*(错误|异常|失败|出错了?|(调用|执行|操作|请求|查询|支付|退款|提交)失败)\s*([:：，,。!！]|\z)'
    exclusions: '\A\s*(error|failed|failure):\s*(0|none|null|false)\s*(,|$)'
    status: error

  - id: error_field
    description: A JSON result whose own top-level fields say that the call failed.
    priority: 60
    scope: [tool, retrieval]
    patterns:
      - '\J["''](error|errors|exception|error_?message)["'']\s*:\s*(["''][^"'']|\{\s*["'']|\[\s*["''{]|true)'
      - '\J["'']((success|ok)["'']\s*:\s*false|status["'']\s*:\s*["'']error["'']|is_?error["'']\s*:\s*true)'
      - '["'']is_?error["'']\s*:\s*true\s*\}\s*\z'
    exclusions: '\J["''](error|error_?message)["'']\s*:\s*["''](none|null|ok|no error|success)["'']'
    exclude_names: '(\b|_)logs?(\b|_)|(\b|_)(get|list|look_?up|search|find|fetch|read|describe|retrieve|show|view)_(\w+_)?(ticket|incident)s?(\b|_)|(\A|__|\.)(ticket|incident)s?(\z|[_.](get|list|search|lookup|details|info|status))'
    status: error

  - id: command_failed
    description: A program ended with a code other than zero.
    priority: 60
    scope: [tool, llm, agent]
    patterns:
      - '\A\W*exit[ _]?(code|status)\W{1,3}[1-9]'
      - '\A(the )?(script|command|process|program)\b[^\n]*(exited|failed) with [a-z ]*(code|status):? -?[1-9]'
    status: error

  - id: shell_failed
    description: The output of a command shows that it failed.
    priority: 55
    patterns:
      - '^\W?(exit[ _]?(code|status)|return ?code)\W{1,3}[1-9]\d*\W*\z'
      - '\J"(exit_?code|return_?code)"\s*:\s*-?[1-9]'
      - '"(exit_?code|return_?code)"\s*:\s*-?[1-9]\d*\s*\}\s*\z'
      - '\A[\w/.: -]+: (command not found|no such file or directory)\s*\z'
      - '^=* ?[1-9]\d* (failed|errors?)(, \d+ \w+)*( in [\d.]+s[^\n]*)?\s*\z'
      - '^FAILED \((failures|errors)=\d'
    exclude_names: &viewers '(\b|_)(logs?|grep|cat|tail|docs?|kb|read|view|open|search|fetch|browse|visit)(\b|_)'
    status: error

  - id: stack_trace
    description: The output ends in a stack trace. One in a code fence, or with prose after it, is only quoted.
    priority: 55
    scope: [tool, llm, agent]
    patterns:
      - '^ +File "[^\n]*", line \d+[^\n]*\n( [^\n]*\n)*(?-i:[A-Za-z][\w.]*(Error|Exception|Exit|Interrupt|Timeout))\b[^\n]*\s*\z'
      - '^[^\n]*(?-i:Error|Exception)\b[^\n]*(\n\s+at [^\n]+)+\s*\z'
    exclude_names: *viewers
    status: error

  - id: step_limit
    description: The framework stopped the run at its limit.
    priority: 50
    scope: [tool, llm, agent]
    patterns:
      - '\A\W*(max(imum)?( number of)? (rounds|turns|steps|iterations|messages|time)\b[^\n]{0,20}(reached|exceeded)|reached (the )?max(imum)?( number of)? (rounds|turns|steps|iterations))[^\n]{0,80}$'
      - '\A\W*(agent stopped due to (iteration|max)|recursion limit of \d+ reached|sorry, need more steps)[^\n]{0,200}$'
    exclusions: *advice
    status: error
    categories: inconclusive

  # Warnings: the step worked, and did not give what was wanted.
  - id: bot_wall
    description: A site asked for proof of a human instead of showing the page.
    priority: 45
    scope: [tool, retrieval, llm, agent]
    max_length: 6000
    patterns:
      - '^\W*(please )?(verify(ing)?|confirm) (that )?you are (a )?human'
      - '^\W*(press (&|and) hold to confirm|checking (if the site connection is secure|your browser before)|enable javascript and cookies to continue|sorry, you have been blocked)'
      - 'made us think (that )?you (were|are|might be) a bot|detected unusual traffic from your'
      - '^\W*(请完成(安全|人机)验证|请输入验证码以继续)'
    status: warning
    categories: guardrail

  - id: error_page
    description: A page or file viewer shows an HTTP error as its title.
    priority: 45
    scope: [tool, retrieval, llm, agent]
    max_length: 4000
    patterns:
      - '(^title: *|<title>)(error [45]\d\d|[45]\d\d\W+(not found|forbidden|bad gateway|service unavailable|error)|page not found|access denied) *($|<)'
      - '\A\W*[45]\d\d\W+(not found|forbidden|bad request)\W*$'
    status: warning

  # A policy cannot tell whether a call with one of these two marks succeeded.
  - id: failed_state
    description: The result reports a failure or a refusal, which may be the call's own.
    priority: 30
    patterns:
      - '\J["''](status|state|result)["'']\s*:\s*["''](fail|failed|failure|declined|rejected|denied)["'']'
      - '\A\W*([a-z]+ ){1,2}failed([:.!]|\s*\z)'
    exclusions: '\A\W*(no|none|nothing|zero)\b'
    status: warning

  - id: failed_request
    description: The result gives an HTTP error's code or an API's list of errors, or says that the user refused the call.
    priority: 30
    patterns:
      - '\J["''](status|status_?code|http_?status)["'']\s*:\s*["'']?[45]\d\d["'']?\s*[,}]'
      - '\J"code"\s*:\s*[45]\d\d\s*,\s*"message"'
      - '\A\s*\[\s*\{\s*(("message"\s*:\s*"([^"\\]|\\.)*",\s*)?"errorCode"\s*:\s*"[A-Z_]+"|"error"\s*:\s*\{)'
      - '\A\s*\{\s*"data"\s*:[^\[]*"userErrors"\s*:\s*\[\s*\{'
      - '\A\W*((the )?user (has )?(denied|rejected|declined|doesn.t want to proceed)|(\w+ ){0,3}(denied|rejected|declined) by (the )?user)'
    status: warning

  - id: nothing_found
    description: A short result saying that there is nothing.
    priority: 20
    scope: [tool, retrieval]
    max_length: 200
    patterns:
      - '\A\W*no (\w+ )?(results?|matches|records?|documents?|data)( (were |was )?(found|available|returned))?\b'
      - '\A[^\n{\[]*\b(not found|does not exist)\b'
      - '\A[^\n{\[]*(未找到|没有找到|找不到|不存在|无结果)'
    exclusions: '\A\W*(error|if|when|how)\b|如果'
    status: warning

  - id: refusal
    description: The model opens by declining to help.
    priority: 20
    scope: [llm, agent]
    max_length: 300
    patterns:
      - '\A((I.m|I am) sorry|sorry)?\W*(but )?I (can.?t|cannot|won.t|am unable to|.m unable to) (help|assist|comply) with (that|this)( request)?\W*\z'
      - '\A(很)?(抱歉|对不起)\W*我(无法|不能)(协助|帮助|提供)'
    status: warning
    categories: guardrail
