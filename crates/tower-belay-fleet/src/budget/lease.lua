-- Sets how much of a budget one holder has in all, spent or not. Sending it twice changes nothing.
-- KEYS: the budget's hash, which expires with its period.
-- ARGV: holder, sequence, period, the period's end as the holder knows it or 0, limit,
--       keep (granted whatever the limit), need (granted if it fits), want (granted if there is plenty).
local hash, holder, sequence, period = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
local known, limit = tonumber(ARGV[4]), tonumber(ARGV[5])
local keep, need, want = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function whole(number) return string.format('%.0f', number) end

local function end_of_month()
  local ends, year = 0, 1970
  while true do
    local leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    for _, days in ipairs({ 31, leap and 29 or 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }) do
      ends = ends + days * 86400000
      if ends > now then return ends end
    end
    year = year + 1
  end
end

local ends = 0
if period == 'month' then
  ends = end_of_month()
elseif period ~= 'forever' then
  ends = (math.floor(now / period) + 1) * period
end
local left = math.max(ends - now, 0)
if known ~= 0 and known ~= ends then return { ends, left, 0, 0 } end
if (tonumber(redis.call('HGET', hash, 'ends')) or ends) ~= ends then redis.call('DEL', hash) end

local stored = redis.call('HMGET', hash, 'total', 'held:' .. holder, 'sequence:' .. holder)
local total, held = tonumber(stored[1]) or 0, tonumber(stored[2]) or 0
if sequence > (tonumber(stored[3]) or 0) then
  local free = math.max(limit - (total - held) - keep, 0)
  -- Chunks shrink with what is left, but not so far that each call needs a round trip.
  local extra = math.min(free, math.max(need, math.min(want, math.max(math.floor(free / 16), 8 * need))))
  if need > free then extra = 0 end
  total, held = total - held + keep + extra, keep + extra
  redis.call('HSET', hash, 'ends', whole(ends), 'total', whole(total),
    'held:' .. holder, whole(held), 'sequence:' .. holder, sequence)
  if ends > 0 then redis.call('PEXPIREAT', hash, whole(ends)) end
end
return { ends, left, held, total }
