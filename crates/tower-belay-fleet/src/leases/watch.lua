-- Gives the ledger's id, and the budgets that some node is short of. It also deletes those that have ended.
-- It always writes, so that it fails on a Redis that is read-only or full.
redis.call('HSET', ledger, 'watched', whole(now))
for _, budget in ipairs(redis.call('ZRANGEBYSCORE', endings, '-inf', whole(now), 'LIMIT', 0, 100)) do
  if (tonumber(redis.call('HGET', budget, 'ends')) or 0) <= now then redis.call('DEL', budget) end
  redis.call('ZREM', endings, budget)
end

local fields, wanted = redis.call('HGETALL', ledger), {}
for at = 1, #fields, 2 do
  local budget = fields[at]:match('^wanted:(.*)')
  if budget and now - fields[at + 1] < WISH_LASTS then
    wanted[#wanted + 1] = budget
  elseif budget then
    redis.call('HDEL', ledger, fields[at])
  end
end
return { tonumber(redis.call('HGET', ledger, 'id')), wanted }
