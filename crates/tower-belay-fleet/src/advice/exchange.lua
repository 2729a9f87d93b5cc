-- Takes one node's news, and gives it the fleet's advice. Times are milliseconds on Redis's clock.
-- KEYS: a hash for each breaker, with a field for each of its keys that is in trouble.
-- ARGV: the node, the reporters needed, and then for each breaker a JSON object of news by key.
local node, needed = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local TURN, GRACE, MOST_KEYS = 2000, 5000, 1000

local function take(state, news)
  if news.paused then state.paused = math.max(state.paused or 0, now + news.paused) end
  if news.closed then
    state.reports[node] = nil
    if state.outage then state.reports, state.outage = {}, nil end
  end
  if news.opened then
    -- Unless a probe renews them, a report and an outage lapse one cooldown after a probe is due.
    local lapses, count = now + 2 * news.opened + GRACE, 0
    state.reports[node] = lapses
    for _ in pairs(state.reports) do count = count + 1 end
    local outage = state.outage
    if (outage and outage.prober == node) or (not outage and count >= needed) then
      state.outage = { due = now + news.opened, lapses = lapses, failed = outage and node }
    end
  end
end

-- The turn to probe goes to a node that has traffic, and lasts for as long as its probe does.
local function take_turn(outage, news)
  if outage.prober == node and news.probing then
    outage.turn_ends = now + TURN
    outage.lapses = math.max(outage.lapses, now + GRACE)
  elseif outage.prober == node and now > outage.turn_ends and outage.wanted then
    outage.prober, outage.wanted = nil, nil
  elseif news.turned_away and outage.prober ~= node then
    -- A node whose probe has just failed lets the others go first: the fault may be its own.
    local due = outage.due + (outage.failed == node and TURN or 0)
    if now >= due and (not outage.prober or now > outage.turn_ends + TURN) then
      outage.prober, outage.turn_ends, outage.wanted = node, now + TURN, nil
    elseif outage.prober then
      outage.wanted = true
    end
  end
end

local advice = {}
for index, hash in ipairs(KEYS) do
  local all_news, stored, count = cjson.decode(ARGV[index + 2]), {}, 0
  local fields = redis.call('HGETALL', hash)
  for at = 1, #fields, 2 do stored[fields[at]], count = fields[at + 1], count + 1 end
  for key in pairs(all_news) do
    if not stored[key] and count < MOST_KEYS then stored[key], count = '{"reports":{}}', count + 1 end
  end

  local last = 0
  for key, json in pairs(stored) do
    local state, news = cjson.decode(json), all_news[key] or {}
    for reporter, lapses in pairs(state.reports) do
      if lapses <= now then state.reports[reporter] = nil end
    end
    if state.outage and state.outage.lapses <= now then state.outage = nil end
    take(state, news)
    local outage = state.outage
    if outage then take_turn(outage, news) end

    local lapses = math.max(state.paused or 0, outage and outage.lapses or 0)
    for _, report in pairs(state.reports) do lapses = math.max(lapses, report) end
    last = math.max(last, lapses)
    if lapses > now then
      local changed = cjson.encode(state)
      if changed ~= json then redis.call('HSET', hash, key, changed) end
      local wait = (outage and outage.prober ~= node) and math.max(outage.due - now, 0) or -1
      advice[#advice + 1] = { index - 1, key, wait, math.max((state.paused or 0) - now, 0) }
    else
      redis.call('HDEL', hash, key)
    end
  end
  if last > now then redis.call('PEXPIRE', hash, string.format('%.0f', last - now)) end
end
return advice
