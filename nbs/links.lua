-- nbdev writes links that need the addresses of a repository and of the site, and the project names neither.
function Link(link)
  if link.target:match("^/?blob/") then
    return {}
  end
  -- The inner notebooks have no page.
  if link.target:match("core/.*%.html") or link.target:match("bench/.*%.html") then
    return link.content
  end
  if not FORMAT:match("html") and link.target:match("changelog%.md$") then
    link.target = "CHANGELOG.md"
    return link
  end
  if not FORMAT:match("html") and link.target:match("^/") then
    return link.content
  end
  -- The README lies one folder above the notebooks.
  if not FORMAT:match("html") and link.target:match("^[%w_/]+%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end
