-- The start of both scripts. KEYS[1] is a hash whose `id` changes when Redis has lost a budget, and
-- KEYS[2] says when each budget's hash ends. None of them expires, so no `volatile` policy evicts them.
local ledger, endings = KEYS[1], KEYS[2]
local time = redis.call('TIME')
local now, unique = time[1] * 1000 + math.floor(time[2] / 1000), time[1] * 1000000 + time[2]
local function whole(number) return string.format('%.0f', number) end
-- How long one node's wish for more of a budget holds the others back.
local WISH_LASTS = 1500

local function begin_again() redis.call('HSET', ledger, 'id', whole(unique), 'since', whole(now)) end
if not redis.call('HGET', ledger, 'id') then begin_again() end
