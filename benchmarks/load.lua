-- For wrk with one thread: posts the reports of a file in a loop, each time under a new id.
-- When time or reports run out, it waits for every response, so that the count it prints is exact.
-- Arguments: the file, reports per request, seconds, the maximum report count, a seed.

local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanoseconds; } timespec;
  int clock_gettime(int clock, timespec *now);
]])

local MONOTONIC, timespec = 1, ffi.new("timespec")
local before_id, after_id, parts = {}, {}, {}
local batch_size, seconds, max_count, header, idle_request, start_time, is_primed
local sent, pending_count, accepted = 0, 0, 0

local function get_time()
  ffi.C.clock_gettime(MONOTONIC, timespec)
  return tonumber(timespec.seconds) + tonumber(timespec.nanoseconds) / 1e9
end

local function is_finished()
  return sent >= max_count or get_time() - start_time >= seconds
end

local function random_hex()
  return bit.tohex(math.random(0, 0xffffffff))
end

function init(args)
  for line in io.lines(args[1]) do
    local index = #before_id + 1
    before_id[index], after_id[index] = line:match('^(.*"id":")%x+(".*)$')
  end
  batch_size, seconds, max_count = tonumber(args[2]), tonumber(args[3]), tonumber(args[4])
  math.randomseed(tonumber(args[5]))
  header = "POST /v1/reports HTTP/1.1\r\nHost: " .. wrk.headers["Host"] .. "\r\nContent-Type: "
    .. (batch_size == 1 and "application/json" or "application/x-ndjson") .. "\r\nContent-Length: "
  idle_request = wrk.format("GET", "/healthz")
end

function request()
  if not is_primed then -- wrk asks for one request that it only inspects.
    is_primed = true
    return idle_request
  end
  start_time = start_time or get_time()
  if is_finished() then
    return idle_request
  end
  local count = math.min(batch_size, max_count - sent)
  for line = 1, count do
    local index = (sent + line - 1) % #before_id + 1
    parts[line] = before_id[index] .. random_hex() .. random_hex() .. random_hex() .. random_hex() .. after_id[index]
  end
  sent, pending_count = sent + count, pending_count + 1
  local body = table.concat(parts, "\n", 1, count)
  return header .. #body .. "\r\n\r\n" .. body
end

function response(status, _, body)
  if status ~= 200 then
    io.stderr:write("HTTP ", status, ": ", body:sub(1, 200), "\n")
    os.exit(1)
  end
  local count = body:match('"accepted": ?(%d+)')
  if count then
    accepted, pending_count = accepted + tonumber(count), pending_count - 1
  end
  if pending_count == 0 and is_finished() then
    print("finished", sent, accepted, get_time() - start_time)
    os.exit(0)
  end
end
