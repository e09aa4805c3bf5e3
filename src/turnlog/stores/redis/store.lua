-- The store's operations. Redis runs each as one atomic step. ARGV[1] names the operation.
--
-- A session is one hash, so that it expires and is deleted whole. Its fields:
--   owner, expires          the lease
--   info, stem              its row in the list, and where that is indexed
--   id:PART, version:PART   a log
--   N:PART                  a log's Nth entry
--
-- Sessions are spread over buckets. A bucket's keys share a Cluster slot, and it has three sorted
-- sets of its own, so that a session's log and its place in the list change together.
--   index    members in text order: a group, then a rank (the time of the last write, and the id)
--   due      stems, by when recovery should look at them
--   expiry   stems, by when Redis removes their sessions
-- A stem is a user's id (32 digits), the first letter of a status, and a rank (16 + 32 digits).
-- The bucket's hash `labels` has the ids of each session's labels, joined. Each makes a group.

local session, index, due, expiry, labels = unpack(KEYS)
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local op = {}

local function members(stem)
  local user, status, rank = stem:sub(1, 32), stem:sub(33, 33), ':' .. stem:sub(34)
  return rank, user .. rank, status .. rank, user .. status .. rank
end

local function label_member(label, stem)
  return '#' .. label .. ':' .. stem:sub(34)
end

local LABEL = ('.'):rep(32)

local function unlist(stem)
  if not stem then return end
  local ids = call('HGET', labels, stem:sub(-32))
  if ids then
    for label in ids:gmatch(LABEL) do call('ZREM', index, label_member(label, stem)) end
    call('HDEL', labels, stem:sub(-32))
  end
  call('ZREM', index, members(stem))
  call('ZREM', due, stem)
  call('ZREM', expiry, stem)
end

local function unlist_expired(limit)
  for _, stem in ipairs(call('ZRANGEBYSCORE', expiry, 0, now - 1, 'LIMIT', 0, limit)) do
    unlist(stem)
  end
end

local function expire_at(time, stem)
  call('PEXPIREAT', session, time)
  call('ZADD', expiry, time, stem)
end

-- A server at its maxmemory lets a script go on once it has written, and HDEL is always allowed. So
-- leases work there, and with them the deletions that make room.
local function hold(owner, span)
  call('HDEL', session, 'expires')
  call('HSET', session, 'owner', owner, 'expires', now + span)
  local left = call('PTTL', session)
  if left >= 0 and left < tonumber(span) then
    expire_at(now + span, call('HGET', session, 'stem'))
  end
end

-- A user whom the ACL gives no channels can still write. Its watchers fall back to polling.
local function announce(prefix, id, part)
  redis.pcall('PUBLISH', prefix .. (part == 'inbox' and part or id), id .. part)
end

local function state(part)
  local log = call('HMGET', session, 'id:' .. part, 'version:' .. part, 'version:inbox')
  return log[1] or '', tonumber(log[2]) or 0, tonumber(log[3]) or 0
end

-- The page ends with the entry that reaches `bytes`. An entry that has gone missing reads as empty.
function op.read(part, after, limit, bytes)
  local log_id, version, inbox_version = state(part)
  local page = {log_id, version, inbox_version, string.format('%d.%06d', clock[1], clock[2])}
  local room = tonumber(bytes)
  for number = after + 1, math.min(version, after + limit) do
    page[#page + 1] = call('HGET', session, number .. ':' .. part) or ''
    room = room - #page[#page]
    if room <= 0 then break end
  end
  return page
end

-- A reply of `heads` in MessagePack, and then the pieces, joined into a few strings. The client is
-- slow to read many strings, and Lua to join more than its buffer holds.
local function packed(heads, pieces, between)
  local reply, first, size, count = {cmsgpack.pack(heads)}, 1, 0, #pieces
  for last, piece in ipairs(pieces) do
    size = size + #piece
    if size + #(pieces[last + 1] or '') > 8000 or last == count then
      reply[#reply + 1] = first == last and piece or table.concat(pieces, between, first, last)
      first, size = last + 1, 0
    end
  end
  return reply
end

-- `session` is the start of the name of each session in the bucket, and `logs` has an id, a part and
-- a place for each. Gives each page's log id, version and sizes, and all entries, `packed`.
function op.read_many(logs, limit, bytes)
  local heads, pieces, count, names = {}, {}, 0, {}
  local function fields(part, first)  -- of 16 entries; kept, since Lua writes numbers slowly
    names[part] = names[part] or {}
    local known = names[part]
    if not known[first] then
      known[first] = {}
      for n = 1, 16 do known[first][n] = string.format('%d:%s', first + n - 1, part) end
    end
    return known[first]
  end
  for n, log in ipairs(cjson.decode(logs)) do
    local name, part, after = session .. log[1], log[2], log[3]
    local found = call('HMGET', name, 'id:' .. part, 'version:' .. part)
    local version, room = tonumber(found[2]) or 0, tonumber(bytes)
    local last, sizes = math.min(version, after + limit), {}
    for first = after + 1, last, 16 do
      local wanted = math.min(16, last - first + 1)
      local entries = call('HMGET', name, unpack(fields(part, first), 1, wanted))
      for place = 1, wanted do
        local entry = entries[place] or ''
        count, room = count + 1, room - #entry
        pieces[count], sizes[first - after + place - 1] = entry, #entry
        if room <= 0 then break end
      end
      if room <= 0 then break end
    end
    heads[n] = {found[1] or '', version, sizes}
  end
  return packed(heads, pieces, '\n')
end

function op.acquire(part, after, limit, bytes, owner, span)
  local holder, expires = unpack(call('HMGET', session, 'owner', 'expires'))
  if holder and holder ~= owner and tonumber(expires) > now then return false end
  hold(owner, span)
  return op.read(part, after, limit, bytes)
end

function op.renew(prefix, id, owner, span)
  if call('HGET', session, 'owner') ~= owner then return 0 end
  if span == '0' then
    call('HDEL', session, 'owner', 'expires')
    announce(prefix, id, '')
  else
    hold(owner, span)
  end
  return 1
end

-- `session` is the start of the name of each session in the bucket. Ids and owners follow `span`.
function op.renew_many(span)
  local start, held = session, {}
  for argument = 3, #ARGV, 2 do
    session = start .. ARGV[argument]
    local ours = redis.pcall('HGET', session, 'owner') == ARGV[argument + 1]
    if ours then hold(ARGV[argument + 1], span) end
    held[#held + 1] = ours and 1 or 0
  end
  return held
end

local function list(info, stem, due_at, lifetime, label_ids)
  unlist(call('HGET', session, 'stem'))
  call('HSET', session, 'info', info, 'stem', stem)
  local all, by_user, by_status, by_both = members(stem)
  call('ZADD', index, 0, all, 0, by_user, 0, by_status, 0, by_both)
  if label_ids ~= '' then call('HSET', labels, stem:sub(-32), label_ids) end
  for label in label_ids:gmatch(LABEL) do call('ZADD', index, 0, label_member(label, stem)) end
  if due_at ~= '' then call('ZADD', due, due_at, stem) end
  if lifetime == '0' then
    call('PERSIST', session)
  else
    expire_at(math.max(now + lifetime, tonumber(call('HGET', session, 'expires')) or 0), stem)
    unlist_expired(8)
  end
end

-- The feed (see stores/changes.py). The bucket's hash `readers` has each reader's name. A reader has
-- a sorted set of the marked sessions, and a hash whose fields are one of these and a session's id:
--   stamp, base, cursor   as in a Change
--   names, deleted        the start of its row, when it was last seen and when it was deleted
--   seen                  its signature, when it was last seen
local bucket = index:sub(1, -6)
local readers = bucket .. 'readers'

local function reader_keys(name)
  return bucket .. 'feed:' .. name, bucket .. 'marked:' .. name
end

local function mark(name, id)
  local feed, marked = reader_keys(name)
  call('HINCRBY', feed, 'stamp' .. id, 1)
  call('ZADD', marked, 'NX', now, id)
  return feed
end

local function names_in(info)
  return info:sub(1, (info:find(',"status":"', 1, true) or 1) - 1)
end

local last_entry = #ARGV

-- The entries follow the named arguments. Returns the inbox's version, or what refused the write.
function op.append(prefix, id, part, log_id, expected, owner, mail, release, info, ...)
  local holder = call('HGET', session, 'owner')
  local found, version, inbox_version = state(part)
  if (owner ~= '' and owner ~= holder) or version ~= tonumber(expected)
    or (version > 0 and found ~= log_id) or (mail ~= '' and inbox_version > tonumber(mail)) then
    return {holder or '', found, version}
  end
  for argument = 15, last_entry do
    version = version + 1
    call('HSET', session, version .. ':' .. part, ARGV[argument])
  end
  call('HSET', session, 'id:' .. part, log_id, 'version:' .. part, version)
  if release == '1' then call('HDEL', session, 'owner', 'expires') end
  if info ~= '' then list(info, ...) end
  if part == '' or part:sub(1, 5) == 'call_' then
    for _, name in ipairs(call('HKEYS', readers)) do
      local feed = mark(name, id)
      if part == '' then call('HSETNX', feed, 'base' .. id, expected) end
    end
  end
  announce(prefix, id, part)
  if release == '1' and part ~= '' then announce(prefix, id, '') end
  return part == 'inbox' and version or inbox_version
end

-- As `append`. Its entries are followed by pairs of a number and a new entry, and then their count.
function op.overwrite(prefix, id, part, ...)
  last_entry = #ARGV - 1 - 2 * ARGV[#ARGV]
  local stem = call('HGET', session, 'stem')
  local expires = stem and call('ZSCORE', expiry, stem)
  local reply = op.append(prefix, id, part, ...)
  if type(reply) == 'number' then
    -- A new key for its row is no new write, so the session expires when it would have.
    if expires and stem == call('HGET', session, 'stem') then expire_at(expires, stem) end
    for argument = last_entry + 1, #ARGV - 1, 2 do
      call('HSET', session, ARGV[argument] .. ':' .. part, ARGV[argument + 1])
    end
  end
  return reply
end

function op.delete(prefix, id, part)
  if part == '' then
    unlist(call('HGET', session, 'stem'))
    local info = redis.pcall('HGET', session, 'info')
    call('UNLINK', session)
    for _, name in ipairs(type(info) == 'string' and call('HKEYS', readers) or {}) do
      call('HSET', mark(name, id), 'base' .. id, 0, 'deleted' .. id, names_in(info))
    end
    announce(prefix, id, '*')
    announce(prefix, id, 'inbox')
  else
    local _, version = state(part)
    for number = 1, version do call('HDEL', session, number .. ':' .. part) end
    call('HDEL', session, 'id:' .. part, 'version:' .. part)
    announce(prefix, id, part)
  end
end

-- For the two listings, `session` is the start of the name of each session in the bucket.
-- Both return lines of text: a rank, then the session's row.
local function add_line(lines, rank)
  local stem, info = unpack(redis.pcall('HMGET', session .. rank:sub(17), 'stem', 'info'))
  if stem and stem:sub(34) == rank then lines[#lines + 1] = rank .. (info or '') end
end

function op.sessions(group, below, limit)
  unlist_expired(1000)
  local lines, top = {}, group .. ':' .. below
  repeat
    local found = call(
      'ZREVRANGEBYLEX', index, '(' .. top, '(' .. group .. ':', 'LIMIT', 0, limit - #lines)
    for _, member in ipairs(found) do add_line(lines, member:sub(-48)) end
    top = found[#found]
  until not top
  return table.concat(lines, '\n')
end

function op.due(time)
  local lines = {}
  for _, stem in ipairs(call('ZRANGEBYSCORE', due, '-inf', time)) do
    add_line(lines, stem:sub(34))
  end
  return table.concat(lines, '\n')
end

-- One step of a scan of the bucket: the next cursor, then a session's id and a part for each log.
function op.logs(cursor)
  local pattern = session:gsub('%p', '\\%0') .. string.rep('[0-9a-f]', 32)
  local step = call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
  local reply = {step[1]}
  for _, name in ipairs(step[2]) do
    for _, field in ipairs(call('HKEYS', name)) do
      if field:sub(1, 3) == 'id:' then reply[#reply + 1] = name:sub(-32) .. field:sub(4) end
    end
  end
  return reply
end

function op.readers()
  return call('HGETALL', readers)
end

function op.register(name, terms)
  call('HSETNX', readers, name, terms)
  return call('HGET', readers, name)
end

function op.drop(name)
  call('HDEL', readers, name)
  return call('UNLINK', reader_keys(name))
end

-- It changes with each write to the session, whoever makes it: it is the status and the time of its
-- row and, since a running turn may write without changing those, then also the number of its
-- fields. The value of `field` follows.
local function signature(id, field)
  local name = bucket .. id
  local found = redis.pcall('HMGET', name, 'stem', 'owner', field or 'stem')
  local signed = found[1] and found[1]:sub(33, 49)
  if signed and signed:sub(1, 1) == 'r' then
    signed = signed .. call('HLEN', name) - (found[2] and 2 or 0)
  end
  return signed, found[3]
end

-- Gives the session's row, and adds to `fields` what its reader is to keep of it.
local function see(id, fields)
  local signed, info = signature(id, 'info')
  if info then
    local n = #fields
    fields[n + 1], fields[n + 2] = 'seen' .. id, signed or ''
    fields[n + 3], fields[n + 4] = 'names' .. id, names_in(info)
  end
  return info
end

-- Runs a command on a key with these further arguments, unless there are none.
local function call_with(command, key, arguments)
  return #arguments > 0 and call(command, key, unpack(arguments)) or {}
end

-- The values of these fields of each session, one session after another.
local function fields_of(feed, ids, ...)
  local kinds, fields = {...}, {}
  for _, id in ipairs(ids) do
    for _, kind in ipairs(kinds) do fields[#fields + 1] = kind .. id end
  end
  return call_with('HMGET', feed, fields)
end

-- Marks what 0.1 has written, and what is older than the reader: among the running sessions, and a
-- page of those ranked past `after`. The sessions ranked below `old` are only noted. Returns the last
-- rank, if there may be more.
function op.find_written(name, after, old, limit)
  if call('HEXISTS', readers, name) == 0 then return '' end
  local feed, marked = reader_keys(name)
  for _, stem in ipairs(call('ZRANGEBYSCORE', due, 0, 0)) do
    local id = stem:sub(-32)
    local seen = call('HGET', feed, 'seen' .. id)
    if not call('ZSCORE', marked, id) and seen ~= (signature(id) or false) then mark(name, id) end
  end
  local page = call('ZRANGEBYLEX', index, '(:' .. after, '(;', 'LIMIT', 0, limit)
  local ids, ranks, noted = {}, {}, {}
  for n, member in ipairs(page) do ids[n] = member:sub(-32) end
  local marks, unmarked = call_with('ZMSCORE', marked, ids), {}
  for n, id in ipairs(ids) do
    if not marks[n] then unmarked[#unmarked + 1], ranks[id] = id, page[n]:sub(2) end
  end
  for n, seen in ipairs(fields_of(feed, unmarked, 'seen')) do
    local id = unmarked[n]
    if not seen or seen:sub(2, 17) ~= ranks[id]:sub(1, 16) then
      if not seen and ranks[id] < old and call('HEXISTS', feed, 'stamp' .. id) == 0 then
        see(id, noted)
      elseif seen ~= (signature(id) or false) then
        mark(name, id)
      end
    end
  end
  call_with('HSET', feed, noted)
  return #page == tonumber(limit) and page[#page]:sub(2) or ''
end

-- Marks what 0.1 has deleted, and what has expired. Returns where to go on, if there is more.
function op.find_deleted(name, after, limit)
  local found = call('HSCAN', (reader_keys(name)), after, 'MATCH', 'seen*', 'COUNT', limit * 4)
  for n = 1, #found[2], 2 do
    local id = found[2][n]:sub(-32)
    if redis.pcall('HEXISTS', bucket .. id, 'stem') ~= 1 then mark(name, id) end
  end
  return found[1] ~= '0' and found[1] or ''
end

function op.backlog(name)
  local _, marked = reader_keys(name)
  return {call('ZCARD', marked), call('ZRANGE', marked, -1, -1, 'WITHSCORES')[2] or '0'}
end

-- Gives each change's id, stamp, cursor and base, and the sizes of its `deleted` and
-- its row; and all of those, `packed`. What a change lacks is false.
function op.take(name, until_, limit)
  local feed, marked = reader_keys(name)
  local ids = call('ZRANGEBYSCORE', marked, '-inf', until_, 'LIMIT', 0, limit)
  local found = fields_of(feed, ids, 'stamp', 'cursor', 'base', 'deleted', 'names')
  local heads, pieces, seen = {}, {}, {}
  for n, id in ipairs(ids) do
    local stamp, cursor, base, deleted, names = unpack(found, 5 * n - 4, 5 * n)
    local info = see(id, seen) or false
    deleted = deleted or (not info and names)
    heads[n] = {id, stamp, cursor, base, deleted and #deleted, info and #info}
    pieces[2 * n - 1], pieces[2 * n] = deleted or '', info or ''
  end
  call_with('HSET', feed, seen)
  return packed(heads, pieces, '')
end

function op.acknowledge(name, acknowledgements)
  local feed, marked = reader_keys(name)
  local read, ids, cleared, cursors = cjson.decode(acknowledgements), {}, {}, {}
  for n, each in ipairs(read) do ids[n] = each[1] end
  for n, latest in ipairs(fields_of(feed, ids, 'stamp')) do
    local id, stamp, cursor, is_done, is_gone = unpack(read[n])
    latest = tonumber(latest)
    if latest == stamp and is_done then cleared[#cleared + 1] = id end
    if latest == stamp and is_gone then
      for field in ('stamp base cursor names deleted seen'):gmatch('%a+') do
        call('HDEL', feed, field .. id)
      end
    elseif latest then
      cursors[#cursors + 1], cursors[#cursors + 2] = 'cursor' .. id, cursor
      if latest ~= stamp and is_done then call('ZADD', marked, now, id) end
    end
  end
  call_with('HSET', feed, cursors)
  call_with('ZREM', marked, cleared)
  return 0
end

return op[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 14)))
