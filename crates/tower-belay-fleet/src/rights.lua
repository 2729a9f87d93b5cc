-- Names the first command that the fleet needs and this user may not run. Redis checks rights inside
-- scripts too, where a missing one would look like an outage. KEYS: one that nothing else uses.
local key = KEYS[1]
local commands = {
  { 'TIME' }, { 'HGETALL', key }, { 'HGET', key, '' }, { 'HMGET', key, '' }, { 'HSET', key, '', '' },
  { 'PERSIST', key }, { 'PEXPIRE', key, 1 }, { 'HDEL', key, '' }, { 'ZADD', key, 0, '' }, { 'ZSCORE', key, '' },
  { 'ZRANGEBYSCORE', key, 0, 0 }, { 'ZREM', key, '' }, { 'DEL', key },
}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  local error = type(reply) == 'table' and reply.err or ''
  if error:find('permission') or error:find("can't run") then return command[1] end
end
return false
