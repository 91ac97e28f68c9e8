-- nbdev describes arguments in comments of the signature, where they run off the page. This moves them to a table.
local function cell(markdown)
  local text = pandoc.read(markdown, "markdown-smart-tex_math_dollars-raw_html-citations").blocks[1]
  return { pandoc.Plain(text and text.content or {}) }
end

function CodeBlock(block)
  local is_signature = block.classes[1] == "python" and not block.classes:includes("cell-code")
  if not (is_signature and block.text:match("^%s*def [%w_]+%(\n.*\n%)[^\n]*%s*$")) then
    return
  end
  local lines, rows = {}, {}
  -- The comment of `**kwargs` comes a line late.
  local text = block.text:gsub("(%*%*[^\n]*)\n(%)[^\n]-:)( # [^\n]*)", "%1,%3\n%2")
  for line in text:gmatch("[^\n]+") do
    local code, description = line:match("^(.-,) # (.*)$")
    if code then
      local name = code:gsub("^%s*%*, ", ""):match("^%s*([%*%w_]+)")
      table.insert(rows, { { pandoc.Plain(pandoc.Code(name)) }, cell(description) })
    end
    code = (code or line):gsub("collections%.abc%.", ""):gsub("typing%.", ""):gsub("that_nlp_library%.[%l_.]+%.", "")
    table.insert(lines, code)
  end
  block.text = table.concat(lines, "\n")
  if #rows == 0 then
    return block
  end
  local left = pandoc.AlignLeft
  local arguments = pandoc.SimpleTable({}, { left, left }, { 0, 0 }, { cell("argument"), cell("meaning") }, rows)
  return { block, pandoc.utils.from_simple_table(arguments) }
end
