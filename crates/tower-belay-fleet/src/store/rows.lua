-- A run's rows. Each is "version leased_until data", with times in milliseconds on Redis's clock.
-- KEYS: the set of all runs, the run's hash of rows, and the sorted set of its steps.
-- ARGV: the operation, the run, the step, and for a write: replaces, lease, data, and whether it is durable.
local runs, rows, steps = KEYS[1], KEYS[2], KEYS[3]
local operation, run, step = ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function read(name)
  local row = redis.call('HGET', rows, name)
  if not row then return false end
  local version, leased_until, data_at = string.match(row, '^(%d+) (%d+) ()')
  return { name, tonumber(version), string.sub(row, data_at), tonumber(leased_until) > now and 1 or 0 }
end

-- The id of the server's history, and how many replicas it has: -1 if this user may not ask.
local function primary()
  local info = redis.pcall('INFO', 'replication')
  if type(info) ~= 'string' then return '', -1 end
  return string.match(info, 'master_replid:(%x+)') or '', tonumber(string.match(info, 'connected_slaves:(%d+)') or 0)
end

if operation == 'get' then
  return read(step)
elseif operation == 'put' then
  local row, replaces, lease = read(step), tonumber(ARGV[4]), tonumber(ARGV[5])
  local id, replicas = '', 0
  if ARGV[7] == '1' then id, replicas = primary() end
  if (row and row[2] or 0) ~= replaces then return { 0, id, replicas } end
  redis.call('HSET', rows, step, string.format('%.0f %.0f ', replaces + 1, lease > 0 and now + lease or 0) .. ARGV[6])
  redis.call('ZADD', steps, 0, step)
  redis.call('SADD', runs, run)
  return { 1, id, replicas }
elseif operation == 'mark' then
  -- `WAIT` covers only what came before a write of its own connection.
  redis.call('SET', rows, '', 'PX', 60000)
  return (primary())
elseif operation == 'after' then
  local page = {}
  for index, name in ipairs(redis.call('ZRANGEBYLEX', steps, '(' .. step, '+', 'LIMIT', 0, 100)) do
    page[index] = read(name)
  end
  return page
elseif operation == 'runs' then
  return redis.call('SMEMBERS', runs)
end
redis.call('UNLINK', rows, steps)
return redis.call('SREM', runs, run)
