-- Sets how much of a budget one holder has in all, spent or not. Sending it twice changes nothing.
-- KEYS: from the third, the budget's hash, a hash of what live holders have not spent, and the hashes
--       of the same budget by other periods, if it takes their place.
-- ARGV: the period, the limit, and an `Ask` as JSON.
local hash, live, period, limit, ask = KEYS[3], KEYS[4], ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
local holder = ask.holder
-- How long live nodes have to report after a loss, and how long a silent one counts as live.
local TO_REPORT, SILENT, NEVER = 1000, 10000, 2 ^ 52

local function this_month()
  local ends, year = 0, 1970
  while true do
    local leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    for _, days in ipairs({ 31, leap and 29 or 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }) do
      ends = ends + days * 86400000
      if ends > now then return ends - days * 86400000, ends end
    end
    year = year + 1
  end
end

local function read(field, from) return tonumber(redis.call('HGET', from or hash, field)) or 0 end
local function write(field, number) redis.call('HSET', hash, field, whole(number)) end

-- Gives the change.
local function hold(name, amount)
  local change = amount - read('held:' .. name)
  write('total', read('total') + change)
  write('held:' .. name, amount)
  return change
end

local began, ends = 0, 0
if period == 'month' then
  began, ends = this_month()
elseif period ~= 'forever' then
  began = math.floor(now / period) * period
  ends = began + period
end
local left = math.max(ends - now, 0)
if ask.period ~= 0 and ask.period ~= ends then return { ends, left, 0, 0, 0, 0, 0, 0 } end

local stored_end, expected_end = tonumber(redis.call('HGET', hash, 'ends')), ends > 0 and ends or NEVER
if stored_end and stored_end ~= ends then redis.call('DEL', hash) end
if not stored_end and tonumber(redis.call('ZSCORE', endings, hash)) == expected_end then begin_again() end
if read('epoch') == 0 then
  redis.call('HSET', hash, 'epoch', whole(unique), 'ends', whole(ends))
  redis.call('ZADD', endings, whole(expected_end), hash)
end
redis.call('PERSIST', hash)

-- What the fleet was last seen to hold, and no live node has reported since, counts as spent.
local last_sequence = read('sequence:' .. holder)
if ask.epoch ~= 0 and ask.epoch ~= read('epoch') and last_sequence == 0 then
  write('lost', math.max(read('lost'), ask.seen_total))
  write('restored', read('restored') + ask.seen_held)
  hold('forgotten', math.max(read('lost') - read('restored'), 0))
  redis.call('HSET', ledger, 'since', whole(math.max(read('since', ledger), now - TO_REPORT / 2)))
end
local is_settling = now - read('since', ledger) < TO_REPORT

for at = 5, #KEYS do
  local other, its_end = KEYS[at], read('ends', KEYS[at])
  local is_recent = read('touched', other) >= began or other:find(':86400000:', 1, true)
  if is_recent and read('total', other) > 0 and (its_end == 0 or its_end > now) then
    write('carried', read('carried') + hold('carried:' .. whole(its_end) .. other, read('total', other) - read('carried', other)))
  end
end

local fields, unspent, wish, has_wished = redis.call('HGETALL', live), 0, 0, false
for at = 1, #fields, 2 do
  local amount, likely, since, by = fields[at + 1]:match('(%d+) (%d+) (%d+) (.*)')
  if now - since >= (fields[at] == 'wish' and WISH_LASTS or SILENT) or tonumber(since) < began then
    redis.call('HDEL', live, fields[at])
    if fields[at] == by and read('held:' .. by) > tonumber(likely) then hold(by, tonumber(likely)) end
  elseif fields[at] == 'wish' then
    has_wished, wish = by == holder, by == holder and 0 or tonumber(amount)
  elseif by ~= holder then
    unspent = unspent + amount
  end
end
local function tell(field, amount)
  redis.call('HSET', live, field, whole(amount) .. ' ' .. whole(ask.likely) .. ' ' .. whole(now) .. ' ' .. holder)
  redis.call('PEXPIRE', live, ends > 0 and left + 1 or 31 * 86400000)
end

if ask.sequence > last_sequence then
  local free = math.max(limit - (read('total') - read('held:' .. holder)) - ask.keep, 0)
  -- The node that ran short first is served first.
  local usable, want = math.max(free - wish, 0), wish > 0 and 0 or ask.want
  -- Chunks shrink with what is left, but not so far that each call needs a round trip.
  local extra = math.min(usable, math.max(ask.need, math.min(want, math.max(math.floor(free / 16), 8 * ask.need))))
  if ask.need > usable or is_settling then extra = 0 end
  hold(holder, ask.keep + extra)
  write('sequence:' .. holder, ask.sequence)
  write('touched', now)
  tell(holder, math.max(ask.keep + extra - ask.spent, 0))
  if ask.need > free and ask.need <= free + unspent and wish == 0 then
    tell('wish', ask.need)
    redis.call('HSET', ledger, 'wanted:' .. hash, whole(now))
  elseif has_wished and extra > 0 then
    redis.call('HDEL', live, 'wish')
  end
end
return { ends, left, read('held:' .. holder), read('total'), unspent, read('epoch'), wish, is_settling and 1 or 0 }
