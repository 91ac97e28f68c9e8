-- nbdev writes links that need the addresses of a repository and of the site, and the project names neither.
function Link(link)
  if link.target:match("^/?blob/") then
    return {}
  end
  if not FORMAT:match("html") and link.target:match("^/") then
    return link.content
  end
end
