// The HTTP client. URLs are relative, so that the page works under any path prefix of a reverse proxy.
// The file name must not start with "api": the server requires a login for every path with that prefix.

const ACTION_TIMEOUT_MS = 8000;
const QUERY_TIMEOUT_MS = 30000;
const HTTP_UNAUTHORIZED = 401;
const HTTP_GATEWAY_ERRORS = [502, 504];

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.isLoginRequired = status === HTTP_UNAUTHORIZED;
    this.isUnanswered = !status || HTTP_GATEWAY_ERRORS.includes(status); // the request may have taken effect
  }
}

// Creates the id by which the server recognises a retry. crypto.randomUUID would require HTTPS.
export const createRequestId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

// Describes the failure of an action that has a request id.
export const formatActionError = (error) =>
  error.isUnanswered ? "No reply from the server. It is safe to try again." : `Not saved: ${error.message}.`;

function throwUnanswered() {
  throw new ApiError("the server does not answer");
}

async function sendRequest(path, options, timeoutMs) {
  const signal = AbortSignal.timeout(timeoutMs);
  const response = await fetch(`api/${path}`, { ...options, cache: "no-store", signal }).catch(throwUnanswered);
  if (response.ok) return response.json().catch(throwUnanswered);
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.detail ?? `the server answers ${response.status}`, response.status);
}

export const fetchJson = (path, query = {}, timeoutMs = QUERY_TIMEOUT_MS) =>
  sendRequest(`${path}?${new URLSearchParams(query)}`, {}, timeoutMs);

export function sendJson(path, body = {}, method = "POST", timeoutMs = ACTION_TIMEOUT_MS) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method, headers, body: JSON.stringify(body) }, timeoutMs);
}

export const uploadFile = (path, file) => sendRequest(path, { method: "PUT", body: file }, QUERY_TIMEOUT_MS);

// Returns a function that awaits `fetchResult` and calls `onResult` or `onError`, unless a later call supersedes it.
export function createLoader(onResult, onError) {
  let latestRequestId = 0;
  return async (fetchResult) => {
    const requestId = ++latestRequestId;
    try {
      const result = await fetchResult();
      if (requestId === latestRequestId) onResult(result);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (requestId === latestRequestId) onError(error);
    }
  };
}
