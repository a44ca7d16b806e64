# Copy this beside the Ergast tables. For the other tasks, replace dnf by top3 or position.
nodes:
  driver: {file: drivers.csv.gz, id_column: driverId}
  constructor: {file: constructors.csv.gz, id_column: constructorId, ignore_columns: [constructorRef, name, url]}
  circuit: {file: circuits.csv.gz, id_column: circuitId, ignore_columns: [circuitRef, name, location, url]}
  race:
    {file: races.csv.gz, id_column: raceId, time_column: date, keys: {circuitId: circuit},
     ignore_columns: [year, name, time, url, fp1_date, fp1_time, fp2_date, fp2_time, fp3_date, fp3_time,
                      quali_date, quali_time, sprint_date, sprint_time]}
  result:
    {file: results.csv.gz, id_column: resultId, time_from: raceId, categorical_columns: [statusId],
     keys: {raceId: race, driverId: driver, constructorId: constructor},
     ignore_columns: [number, positionText, time, milliseconds, fastestLap, rank, fastestLapTime, fastestLapSpeed]}
  qualifying:
    {file: qualifying.csv.gz, id_column: qualifyId, time_from: raceId, ignore_columns: [number, q1, q2, q3],
     keys: {raceId: race, driverId: driver, constructorId: constructor}}
  standing:
    {file: driver_standings.csv.gz, id_column: driverStandingsId, time_from: raceId,
     keys: {raceId: race, driverId: driver}, ignore_columns: [positionText]}
  constructor_result:
    {file: constructor_results.csv.gz, id_column: constructorResultsId, time_from: raceId,
     keys: {raceId: race, constructorId: constructor}, ignore_columns: [status]}
  constructor_standing:
    {file: constructor_standings.csv.gz, id_column: constructorStandingsId, time_from: raceId,
     keys: {raceId: race, constructorId: constructor}, ignore_columns: [positionText]}
examples:
  {nodes: driver, file: tasks/driver_dnf.csv.gz, id_column: driverId, time_column: date, label_column: dnf,
   split_column: split}
