-- Divides a backend's configured rate between the nodes that use it.
-- KEYS: the backend's hash, in which each node has "wanted granted expires".
-- ARGV: this node, and the share that it wants, or nothing if it is leaving.
-- Returns its share in millionths, and the number of nodes.
local key, node, wanted = KEYS[1], ARGV[1], tonumber(ARGV[2])
if not wanted then
  redis.call('HDEL', key, node)
  return { 0, 0 }
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local wants, taken = { wanted }, 0
local fields = redis.call('HGETALL', key)
for index = 1, #fields, 2 do
  local wish, granted, expires = string.match(fields[index + 1], '(%S+) (%S+) (%S+)')
  if tonumber(expires) < now then
    redis.call('HDEL', key, fields[index])
  elseif fields[index] ~= node then
    table.insert(wants, tonumber(wish))
    taken = taken + tonumber(granted)
  end
end

-- Modest nodes get what they want, and the others split the rest. What nobody wants is split too.
table.sort(wants)
local left, share = 1, nil
for index, wish in ipairs(wants) do
  local part = math.min(wish, left / (#wants - index + 1))
  if wish == wanted then share = part end
  left = left - part
end
-- A node grows only into what the others have already given up.
share = math.max(0, math.min(share + left / #wants, 1 - taken))

redis.call('HSET', key, node, string.format('%f %f %.0f', wanted, share, now + 5000))
redis.call('PEXPIRE', key, 5000)
return { math.floor(share * 1000000), #wants }
